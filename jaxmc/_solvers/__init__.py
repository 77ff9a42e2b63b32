"""The solvers: one Solution and one derivative; one loop and gap for the convex ones."""
