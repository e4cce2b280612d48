"""Reads the matrices of safetensors checkpoints that are already quantized."""
