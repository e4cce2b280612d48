"""What the gateway and the engine have in common."""
