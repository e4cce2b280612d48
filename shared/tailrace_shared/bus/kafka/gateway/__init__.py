"""A gateway's end of the Kafka bus."""
