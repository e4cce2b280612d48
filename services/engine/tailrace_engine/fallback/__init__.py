"""Runs a family that has no code here: Transformers' own class, over our paged attention."""
