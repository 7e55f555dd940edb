"""Failure capsules: a failed run, the command that repeats it, and what came of each replay."""
