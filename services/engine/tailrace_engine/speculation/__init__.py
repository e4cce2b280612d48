"""Speculative decoding: the proposers, which guess tokens for the model to verify."""
