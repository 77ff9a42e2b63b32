"""The solvers, with one Solution, one derivative and one duality gap."""
