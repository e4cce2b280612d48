"""Embedding models, which pool hidden states and generate nothing."""
