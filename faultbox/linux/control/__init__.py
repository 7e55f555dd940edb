"""Puts a service's clock, entropy and unsynced data under the test's control."""
