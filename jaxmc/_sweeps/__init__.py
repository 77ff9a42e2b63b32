"""Running and storing many trials."""
