"""Structured output: masks that make a request follow its grammar and avoid its bad words."""
