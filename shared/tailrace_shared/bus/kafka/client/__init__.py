"""Connects to Kafka, and reads, writes and manages its topics."""
