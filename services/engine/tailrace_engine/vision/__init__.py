"""Runs Transformers' vision towers, a little in each step."""
