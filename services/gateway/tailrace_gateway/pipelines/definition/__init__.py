"""What a pipeline file says: its fields, its templates, and the checks that need no broker."""
