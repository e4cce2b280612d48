"""Embedding models and classifiers, which pool hidden states and generate nothing."""
