"""Reads and writes the keys and values of records."""
