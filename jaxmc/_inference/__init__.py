"""Least-squares refits without shrinkage, and their standard errors."""
