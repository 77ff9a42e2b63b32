"""The noise level of some entries, and the components that stand above it."""
