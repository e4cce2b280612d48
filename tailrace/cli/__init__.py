"""The `tailrace` command."""

from tailrace.cli.commands import app, main

__all__ = ["app", "main"]
