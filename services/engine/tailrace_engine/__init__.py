"""The engine: a worker that owns all I/O, and a core process that runs the model."""
