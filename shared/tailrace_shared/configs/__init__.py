"""Reads and changes the configs that come with a checkpoint."""
