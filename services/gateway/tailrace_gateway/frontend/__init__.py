"""Text in, token ids to the bus, text out."""
