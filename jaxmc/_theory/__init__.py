"""Formulas from Jo, *Learning Parameters for Weighted Matrix Completion*."""
