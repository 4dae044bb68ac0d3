"""Samples on a grid; an ODE's record is the one-axis case."""
