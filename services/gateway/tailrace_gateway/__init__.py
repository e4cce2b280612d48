"""The gateway: one Frontend, and a door for each protocol."""
