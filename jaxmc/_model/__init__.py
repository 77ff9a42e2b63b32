"""Fitting on the host: ids of any type in, a model and a report out."""
