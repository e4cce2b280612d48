"""Reads and checks a checkpoint's config, weights and adapters, and makes layers of them."""
