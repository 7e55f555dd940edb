"""One module for each way to have a service."""
