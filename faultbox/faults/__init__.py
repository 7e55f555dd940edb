"""The rule engine and the record of choices."""
