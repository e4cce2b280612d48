"""Stubs generated from shared/proto by `make proto`."""
