"""Wire formats. Each has a parser for its requests and a writer for its responses."""
