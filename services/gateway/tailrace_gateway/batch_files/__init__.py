"""Runs a file of batch lines, for `tailrace run-batch`."""
