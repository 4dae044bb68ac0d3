"""Structured matrices, seen through their products with probe vectors."""
