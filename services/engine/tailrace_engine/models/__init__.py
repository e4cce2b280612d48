"""Model families, each written once over `Ops`."""
