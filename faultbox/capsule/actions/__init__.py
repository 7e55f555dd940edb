"""Makes a capsule from a failed GitHub Actions run."""
