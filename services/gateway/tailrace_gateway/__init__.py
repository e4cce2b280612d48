"""The gateway: one Frontend, the APIs that it serves, and the transports that carry them."""
