"""Each row's best unseen columns."""
