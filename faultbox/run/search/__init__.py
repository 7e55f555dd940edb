"""Searches that read and write the record of choices: sweep and shrink."""
