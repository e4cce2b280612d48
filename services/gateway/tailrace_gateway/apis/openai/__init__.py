"""The OpenAI wire format, whatever carries it."""
