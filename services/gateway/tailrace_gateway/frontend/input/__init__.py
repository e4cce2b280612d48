"""From a caller's prompts and options to checked requests of token ids."""
