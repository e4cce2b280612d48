"""Reads a checkpoint's config, weights and adapters."""
