"""A service that is already running beside us."""
