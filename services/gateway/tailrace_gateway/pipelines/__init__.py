"""The door for programs that produce to Kafka."""
