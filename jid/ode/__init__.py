"""Experiments that integrate a vector field."""
