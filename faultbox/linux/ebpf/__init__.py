"""Compiles the programs of bpf/ with bcc, caches the result, and loads it."""
