"""Proofs that a known matrix is, or is not, what exact completion returns."""
