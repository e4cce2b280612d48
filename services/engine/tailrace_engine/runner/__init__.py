"""Turns a step's plan into tensors, and runs the model on them."""
