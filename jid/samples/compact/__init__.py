"""Known samples against compactly supported tests: gaps, many runs, long records and fields."""
