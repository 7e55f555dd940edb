"""What containers need from the Docker engine."""
