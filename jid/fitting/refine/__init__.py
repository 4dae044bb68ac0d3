"""`refine`: maximum likelihood by multiple shooting."""
