"""PostgreSQL, in version 3 of its protocol."""
