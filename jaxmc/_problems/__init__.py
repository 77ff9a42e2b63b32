"""A problem and its solution, which the solvers and the derivative both work on."""
