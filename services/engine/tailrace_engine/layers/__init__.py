"""Small callable layers that model families are composed of.

A layer holds this rank's packed weights, and touches tensors only through `Ops`, so it runs on
every back end and can be captured. `loading.layer_loader` makes layers from a checkpoint.
"""
