"""The convex and the Gaussian method, and what the two share."""
