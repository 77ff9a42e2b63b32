"""The parts of an objective: data fits, the penalty and the offsets."""
