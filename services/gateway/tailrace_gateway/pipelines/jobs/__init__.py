"""Runs jobs: batch lines that other programs write to a Kafka topic."""
