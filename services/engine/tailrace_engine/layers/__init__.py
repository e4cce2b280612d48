"""The layers that model families are made of, each written once over `Ops`."""
