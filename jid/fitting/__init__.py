"""From data to equations: fits, models, reports and advice."""
