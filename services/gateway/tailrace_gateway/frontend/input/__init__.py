"""Turns a caller's prompts and options into checked requests of token ids."""
