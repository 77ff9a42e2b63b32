"""The solvers: one loop, one Solution and one duality gap for four problems."""
