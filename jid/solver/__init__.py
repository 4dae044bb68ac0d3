"""The one solver: coefficients and their certificate from a `LinearSystem`."""
