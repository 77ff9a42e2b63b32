"""Linear algebra, conjugate gradients, safe arithmetic and checks of input."""
