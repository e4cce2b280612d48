"""Answers the records of Kafka topics: users' own topics by pipeline files, and the jobs topic."""
