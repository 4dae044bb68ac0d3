"""The search for a formula, where the user gives none."""
