"""Every use of aiokafka's private parts and of its protocol classes. pyproject.toml pins the version that they fit."""

import asyncio
import functools
import itertools
import weakref
from collections import OrderedDict
from typing import Any, Final

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.producer.message_accumulator import BatchBuilder as BatchBuilder
from aiokafka.protocol.admin import CreateAclsRequest, SaslAuthenticateRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String
from msgspec import Struct

_TEXT: Final = String("utf-8")


class UnsupportedCompressionError(errors.UnknownError):  # type: ignore[misc]
    """An error of the protocol that aiokafka would report as unknown."""

    errno, message = 76, "UNSUPPORTED_COMPRESSION_TYPE"


errors.kafka_errors.setdefault(UnsupportedCompressionError.errno, UnsupportedCompressionError)


class Fetches(OrderedDict[TopicPartition, Any]):
    """Replaces aiokafka's table of unread fetches, so that a fetch is freed as soon as it is dropped.

    In aiokafka, a fetch that is not read to its end is a reference cycle. A seek or a pause leaves one, with up to a
    megabyte and a decompressed batch. The collector counts objects and not bytes, so hundreds can pile up before it
    runs.
    """

    def __setitem__(self, place: TopicPartition, result: Any) -> None:
        if isinstance(result, FetchResult):
            weakref.finalize(result, result._partition_records._records_iterator.close).atexit = False
        super().__setitem__(place, result)


class Consumer(AIOKafkaConsumer):  # type: ignore[misc]
    """A consumer that keeps its unread fetches in `Fetches`."""

    async def start(self) -> None:
        await super().start()
        self._fetcher._records = Fetches(self._fetcher._records)


class _LeanRecord(Struct, gc=False):
    """All that the fold reads of a record."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


def _lean_record(place: TopicPartition, record: Any) -> _LeanRecord:
    return _LeanRecord(record.offset, record.timestamp, record.key, record.value)


def _take(result: Any, max_records: int | None = None) -> list[_LeanRecord]:
    """Does what `FetchResult.getall` does, without two steps in Python for each record."""
    if not (result.check_assignment(result._topic_partition) and result.has_more()):
        return []
    records = list(itertools.islice(result._partition_records._records_iterator, max_records))
    result._update_position()
    if len(records) != max_records:
        result._partition_records = None
    return records


class _LeanFetches(Fetches):
    def __setitem__(self, place: TopicPartition, result: Any) -> None:
        if isinstance(result, FetchResult):
            result._partition_records._consumer_record = _lean_record
            result.getall = functools.partial(_take, weakref.proxy(result))
        super().__setitem__(place, result)


def use_lean_records(consumer: AIOKafkaConsumer, prefetch_after_s: float) -> None:
    """Makes a started consumer return only what the fold reads, and wait that long to fetch past an unread fetch.

    aiokafka's own record, with eleven fields and the headers, doubles the cost of reading.
    """
    fetcher = consumer._fetcher
    fetcher._records = _LeanFetches(fetcher._records)
    fetcher._prefetch_backoff = prefetch_after_s


def set_fetch_wait(consumer: AIOKafkaConsumer, wait_ms: int, min_bytes: int) -> None:
    """From its next fetch on, the broker answers when it has that many bytes, or after that long."""
    consumer._fetcher._fetch_max_wait_ms, consumer._fetcher._fetch_min_bytes = wait_ms, min_bytes


async def update_metadata(consumer: AIOKafkaConsumer) -> bool:
    """Asks the cluster about the consumer's topics now, and returns whether it answered."""
    return bool(await consumer._client.force_metadata_update())


async def existing_partitions(consumer: AIOKafkaConsumer, topic: str) -> list[int]:
    """Returns a topic's partitions without asking for it by name, which could have the broker create it."""
    cluster = await consumer._client.fetch_all_metadata()
    return sorted(cluster.partitions_for_topic(topic) or ())


def raise_group_error(consumer: AIOKafkaConsumer) -> None:
    """Raises the pending error of the consumer's group, which is not joined again until that has been taken."""
    consumer._coordinator.check_errors()


async def close_connections(consumer: AIOKafkaConsumer) -> None:
    """Closes the sockets of a consumer that failed to stop."""
    await consumer._client.close()


async def halt(producer: AIOKafkaProducer) -> None:
    """Stops sending, and fails what is unsent. `stop` would first wait for delivery."""
    sending = producer._sender.sender_task
    while sending and not sending.done():  # The first cancellation only makes it wait for its requests.
        sending.cancel()
        await asyncio.wait([sending], timeout=0.05)
    producer._message_accumulator.fail_all(errors.ProducerClosed())


def is_login_request(logged: object) -> bool:
    """Returns whether an argument of aiokafka's debug log is a request that holds a password or a token."""
    return bool(getattr(logged, "API_KEY", None) == SaslAuthenticateRequest.API_KEY)


def brokers_of(admin: AIOKafkaAdminClient) -> dict[int, str]:
    """Returns the address that each broker advertises, by its node id."""
    return {each.nodeId: f"{each.host}:{each.port}" for each in admin._client.cluster.brokers()}


async def connect_to(admin: AIOKafkaAdminClient, node: int) -> bool:
    """Connects to one broker, and returns whether that worked."""
    return bool(await admin._client.ready(node))


async def create_acl(admin: AIOKafkaAdminClient, *fields: int | str) -> tuple[int, str | None]:
    """Sends one CreateAcls request, given its fields in the protocol's order. Returns the error code and message."""
    [(code, message)] = (await admin._send_request(CreateAclsRequest(*fields))).creation_responses
    return code, message


async def find_coordinator(admin: AIOKafkaAdminClient, key: str, *, is_transactional: bool) -> int:
    """Asks for the coordinator of a group or of a transactional id, and returns the error code."""
    return int((await admin._send_request(FindCoordinatorRequest(key, int(is_transactional)))).error_code)


async def visible_topics(admin: AIOKafkaAdminClient, names: list[str]) -> set[str]:
    """Returns those of the topics that exist and that this user may see.

    aiokafka's `describe_topics` lets the broker create them, with its defaults. Its `list_topics` decodes every
    partition of the cluster.
    """
    reply = await admin._send_request(MetadataRequest(names, allow_auto_topic_creation=False))
    return {name for code, name, *_ in reply.topics if code in (0, errors.LeaderNotAvailableError.errno)}


async def describe_topics(admin: AIOKafkaAdminClient, names: list[str]) -> list[dict[str, Any]]:
    """Returns the topics as `_MetadataReply` has them, with what this user may do with each. It creates none."""
    return list((await admin._send_request(_Metadata(names))).to_object()["topics"])


class _MetadataReply(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            Array(
                ("error", Int16),
                ("name", _TEXT),
                ("is_internal", Boolean),
                (
                    "partitions",
                    Array(
                        ("error", Int16),
                        *((name, Int32) for name in ("number", "leader", "leader_epoch")),
                        *((name, Array(Int32)) for name in ("replicas", "in_sync", "offline")),
                    ),
                ),
                ("operations", Int32),
            ),
        ),
        ("cluster_operations", Int32),
    )


class _MetadataQuestion(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _MetadataReply
    SCHEMA = Schema(
        ("topics", Array(_TEXT)),
        *((name, Boolean) for name in ("may_create", "with_cluster_operations", "with_topic_operations")),
    )


class _Metadata(Request[_MetadataQuestion]):  # type: ignore[misc]
    """Version 8 (Kafka 2.3) is the first to say what the user may do with a topic. aiokafka stops at 5."""

    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, question: type[_MetadataQuestion]) -> _MetadataQuestion:
        return question(self._topics, False, False, True)
