"""The Redis protocol, RESP."""
