"""The stages of `make gpu-check`. Each has `cases(target)`, which gives its checks by name."""
