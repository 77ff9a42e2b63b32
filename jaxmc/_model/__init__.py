"""The calls that users make, the model that they get, its report and its file."""
