"""Lines of text over TCP."""
