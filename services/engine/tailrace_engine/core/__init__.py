"""The core's process: a synchronous loop that schedules a step, runs it and records its tokens."""
