"""The derivative of a solution, from the conditions that hold at the optimum."""
