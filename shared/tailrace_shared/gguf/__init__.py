"""Presents a GGUF model as a checkpoint in Hugging Face format. It needs no torch."""
