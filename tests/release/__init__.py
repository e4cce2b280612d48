"""Guards what is released: its surface, what it stored, and a fleet that mixes it with this."""
