"""Front ends: each turns one kind of data or experiment into a `LinearSystem`."""
