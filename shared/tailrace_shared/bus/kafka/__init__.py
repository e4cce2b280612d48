"""The bus on Apache Kafka. docs/kafka.md describes its topics and its failover protocol.

Imports run one way: `engine` and `gateway`, then `queue` and `routing`, then `client`, and last
`settings`, `names` and `records`.
"""
