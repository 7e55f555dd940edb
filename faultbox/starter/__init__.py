"""First specs, from a command line or a Compose file."""
