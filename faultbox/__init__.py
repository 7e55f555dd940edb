"""Fault injection and determinism testing for real, unmodified Linux services."""

__version__ = "0.1.0"
