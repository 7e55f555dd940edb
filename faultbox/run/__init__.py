"""One test's life, a suite's life, and replay."""
