"""Arrays, devices, compilation and batched factorisations."""
