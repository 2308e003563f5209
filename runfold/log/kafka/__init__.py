"""Kafka as the log of record. Only the modules that talk to a broker import aiokafka."""
