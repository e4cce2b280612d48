"""Turns the engine's tokens into the deltas of an answer."""
