"""Gaussian models of a table's rows. They run in NumPy, so nothing is compiled."""
