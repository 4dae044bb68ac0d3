"""Integrating ODEs and laws in discrete time, with delays, jumps and sensitivities."""
