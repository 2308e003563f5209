"""Prints a runfold topic up to its present end, as one JSON object a line: key, headers and value.

    pip install 'confluent-kafka[avro]'
    python read_with_confluent.py localhost:9092 runfold.runs http://localhost:8081

It reads what was written with RUNFOLD_REGISTRY_URL set, and uses no code of runfold's.
"""

import json
import sys
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext


def main(servers: str, topic: str, registry_url: str) -> None:
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": registry_url}))
    consumer = Consumer(
        {
            "bootstrap.servers": servers,
            "group.id": "runfold-example",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",  # Snapshots and quarantine copies are written in transactions.
        }
    )
    try:
        if (found := consumer.list_topics(timeout=30).topics.get(topic)) is None:
            sys.exit(f"There is no topic {topic}.")
        unfinished = set(found.partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unfinished])
        while unfinished:
            if (message := consumer.poll(1)) is None:
                continue
            if error := message.error():
                if error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                unfinished.discard(message.partition())
                continue
            headers: Any = message.headers() or ()
            line = {
                "key": (message.key() or b"").decode(),
                "headers": {name: value.decode() for name, value in headers},
                "value": deserialize(message.value(), SerializationContext(topic, MessageField.VALUE)),
            }
            print(json.dumps(line, default=str))
    finally:
        consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
