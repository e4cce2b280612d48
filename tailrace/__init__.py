"""Tailrace: a fast, readable LLM server that never loses a request."""

from importlib.metadata import version

__version__ = version("tailrace")
