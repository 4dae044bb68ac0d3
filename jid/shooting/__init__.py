"""Fitting a trajectory to samples, by shooting."""
