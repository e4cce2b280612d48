"""Turns conversations, and texts to embed, into prompts with the model's own templates."""
