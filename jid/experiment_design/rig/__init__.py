"""`design_run`: the run that a rig allows and that gives the likelihood fit the least error."""
