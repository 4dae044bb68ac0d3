"""Linear systems, formulas, test functions, quadrature and Gaussian measures."""
