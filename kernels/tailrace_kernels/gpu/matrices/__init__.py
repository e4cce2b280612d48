"""Packs matrices, and launches the products with them."""
