"""The APIs that speak JSON. Each has parsers for its requests and writers for its responses."""
