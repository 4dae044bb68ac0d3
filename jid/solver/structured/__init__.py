"""`recover` for a G too large to store, whose structure gives its factorisation."""
