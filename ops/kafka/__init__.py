"""A real Apache Kafka for development and tests, with no Docker."""
