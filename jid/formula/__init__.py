"""Parsing and evaluating formulas."""
