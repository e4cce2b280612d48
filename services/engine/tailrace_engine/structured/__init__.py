"""Structured output: masks that keep a request within its grammar and off its bad words."""
