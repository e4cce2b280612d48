"""Model families, each composed of `layers`, and the loading of a checkpoint into one of them."""
