"""Builds the llguidance grammars that constrain a reply."""
