"""How each family of models writes its thoughts and tool calls, as data."""
