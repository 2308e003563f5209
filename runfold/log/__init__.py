"""Append and read: the embedded log, Kafka, and the relay between them."""
