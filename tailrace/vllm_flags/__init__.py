"""What Tailrace does with each of vLLM's flags, on a command line and as a keyword of `LLM`."""
