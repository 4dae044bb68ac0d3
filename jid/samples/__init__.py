"""From samples on a grid, or along time, to a `LinearSystem`."""
