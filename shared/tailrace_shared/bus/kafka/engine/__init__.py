"""An engine's end of the Kafka bus."""
