"""The convex method: offsets and a weighted low-rank part, tuned and certified."""
