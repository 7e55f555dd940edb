"""The .fb format."""
