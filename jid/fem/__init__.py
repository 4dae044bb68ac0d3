"""Nodal fields on scikit-fem bases, tested against the basis functions themselves."""
