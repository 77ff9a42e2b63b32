"""Treatment effects on panels, whose treated cells are holes to fill."""
