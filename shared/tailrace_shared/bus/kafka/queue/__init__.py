"""A work queue on a consumer group, whose records may finish in any order."""
