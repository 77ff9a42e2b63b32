"""Users' containers and ids, and one description of each column."""
