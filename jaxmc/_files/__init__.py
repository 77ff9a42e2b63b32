"""A path in and a typed table out, and back."""
