"""The command line and the example systems."""
