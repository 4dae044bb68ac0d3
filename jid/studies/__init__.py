"""Studies: questions put to the solver about data or about an experiment."""
