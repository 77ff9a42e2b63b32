"""The penalized problem under squares in NumPy and SciPy, which compile nothing.

Up to a few hundred thousand entries, XLA takes longer to compile the solver and its
derivative than a whole search takes here. The method is that of `_solvers.factored`,
with factors only as wide as the rank.
"""
