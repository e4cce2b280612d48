"""Takes images from a caller's parts to the spans of a prompt."""
