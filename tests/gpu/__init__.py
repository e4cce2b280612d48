"""Checks of the GPU path. They need no pytest, so that a bare GPU host can run them too."""
