"""The door for files of batch lines."""
