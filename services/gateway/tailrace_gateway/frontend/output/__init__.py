"""From the engine's tokens to the deltas of an answer."""
