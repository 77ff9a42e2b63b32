"""Choosing λ, the mix and the offsets' penalties by held-out error."""
