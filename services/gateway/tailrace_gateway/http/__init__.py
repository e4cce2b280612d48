"""Serves the JSON APIs over HTTP."""
