"""Bounded runs on loopback that are too long for `make test`."""
