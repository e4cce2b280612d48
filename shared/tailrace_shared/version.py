"""The version. It stands in the source, so that a tree that is not installed can run."""

VERSION = "0.1.0"
