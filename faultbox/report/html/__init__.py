"""A bundle as one HTML file that works offline."""
