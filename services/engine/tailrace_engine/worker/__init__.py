"""The worker's process: it talks to the bus, keeps each request's tokens, and restarts the core."""
