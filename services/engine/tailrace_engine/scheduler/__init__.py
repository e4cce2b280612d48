"""Decides which tokens each step computes. It holds no tensors."""
