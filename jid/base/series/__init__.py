"""Known samples along one axis, in stretches between gaps. NumPy only: nothing compiles."""
