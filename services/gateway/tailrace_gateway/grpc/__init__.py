"""The gRPC API, and the server that carries it."""
