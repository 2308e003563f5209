"""aiokafka's clients, made to give up in time, to say why, and to keep out of the application's log."""

import asyncio
import collections
import contextlib
import logging
import ssl
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Final, NamedTuple

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient

from runfold.log.kafka import _aiokafka, access_errors
from runfold.log.kafka.compression import compression_for, note_refusal
from runfold.log.kafka.errors import AccessError, BrokerError, CompressionError, RefusedError
from runfold.log.kafka.security import security_options
from runfold.log.kafka.settings import KafkaSettings

TIMEOUT_S: Final = 15.0
"""The limit for one call to the cluster. Left alone, an idempotent producer waits for ever."""

MAX_RECORD_BYTES: Final = 1_048_588
"""A broker's default `message.max.bytes`."""

_BATCH_BYTES: Final = 512 << 10
"""A batch's size before compression.

A larger record travels alone, so no batch is too large because of its neighbours.
"""

FETCH_WAIT_MS: Final = 250
_CLOSE_S: Final = 1.0
_REFUSALS: Final = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
"""The errors that are one record's fault. Any other would meet the next record too, and so counts as an outage."""

_COMPRESSION_REFUSALS: Final = (_aiokafka.UnsupportedCompressionError, errors.UnsupportedForMessageFormatError)
"""Kafka's own answer, and that of Azure Event Hubs."""


class _LoggedWarning(NamedTuple):
    at: float
    message: str
    error: BaseException | None


class _LogFilter(logging.Filter, threading.local):
    """Keeps aiokafka out of the application's log.

    aiokafka logs each retry, and some causes only there. On our threads its latest warnings are kept instead.
    """

    is_ours = False

    def __init__(self) -> None:
        super().__init__()
        self.warnings: collections.deque[_LoggedWarning] = collections.deque(maxlen=16)

    def filter(self, record: logging.LogRecord) -> bool:
        if not self.is_ours:
            return True
        arguments = record.args if isinstance(record.args, tuple) else ()
        error = next((each for each in arguments if isinstance(each, BaseException)), None)
        if record.levelno >= logging.WARNING:
            self.warnings.append(_LoggedWarning(time.monotonic(), record.getMessage(), error))
        if logging.getLogger("aiokafka").level != logging.DEBUG:
            return False
        # Its debug log would print each login request, with the password or token in it.
        return not any(map(_aiokafka.is_login_request, arguments))


_log_filter: Final = _LogFilter()
for _name in list(logging.root.manager.loggerDict):
    if _name.partition(".")[0] == "aiokafka":
        logging.getLogger(_name).addFilter(_log_filter)


@contextlib.asynccontextmanager
async def broker_call(settings: KafkaSettings, timeout: float | None = None) -> AsyncIterator[None]:
    """Raises BrokerError for whatever goes wrong with the cluster inside the block, or takes too long."""
    began = time.monotonic()
    try:
        async with asyncio.timeout(timeout or TIMEOUT_S):
            yield
    except _REFUSALS as error:
        raise RefusedError(f"Kafka at {settings.kafka} refuses a record: {type(error).__name__}.") from error
    except errors.ProducerFenced as error:
        raise BrokerError("The transaction was fenced, as when another worker has taken over a partition.") from error
    except (errors.KafkaError, OSError) as error:
        raise _explained(settings, error, [each for each in _log_filter.warnings if each.at >= began]) from error


def _explained(settings: KafkaSettings, error: Exception, warnings: list[_LoggedWarning]) -> BrokerError:
    """Returns the error with its cause in words. Of several brokers' answers, one that denies access says the most."""
    lead = f"Kafka at {settings.kafka} cannot be used"
    for each in (error, *(warning.error for warning in warnings)):
        if denial := access_errors.denial(settings, each):
            return AccessError(f"{lead}: {denial}.")
    cause = "it does not answer" if isinstance(error, TimeoutError) else str(error)
    if warnings:
        last = warnings[-1]
        if not isinstance(error, errors.KafkaConnectionError):
            cause = f"{cause} ({last.message})"
        elif isinstance(last.error, errors.KafkaConnectionError | ConnectionResetError | ssl.SSLError):
            cause = access_errors.hung_up(settings)
        else:
            cause = last.message
    return BrokerError(f"{lead}: {cause.rstrip('.')}.")


def _options(settings: KafkaSettings, purpose: str) -> dict[str, Any]:
    """Returns the options that every client has.

    A client is made on the thread that will run it, and only ever on a thread of ours.
    """
    _log_filter.is_ours = True
    common = {"bootstrap_servers": settings.kafka, "client_id": f"runfold-{purpose}", "retry_backoff_ms": 50}
    return common | security_options(settings)


def new_admin(settings: KafkaSettings) -> AIOKafkaAdminClient:
    return AIOKafkaAdminClient(**_options(settings, "admin"))


@contextlib.asynccontextmanager
async def administering(settings: KafkaSettings) -> AsyncIterator[AIOKafkaAdminClient]:
    """Yields a connected admin client, for one `broker_call`."""
    admin = new_admin(settings)
    try:
        async with broker_call(settings):
            await admin.start()
            if settings.kafka_sasl == "OAUTHBEARER" and not _aiokafka.brokers_of(admin):
                # aiokafka takes the broker's objection to a token for consent. Its next request is answered blank.
                raise errors.SaslAuthenticationFailed
            yield admin
    finally:
        await discard(admin)


class Producer(AIOKafkaProducer):  # type: ignore[misc]
    """An idempotent producer, with the best compression that the cluster has not refused."""

    def __init__(self, settings: KafkaSettings, purpose: str, **options: Any) -> None:
        self.settings, self.compression = settings, compression_for(settings)
        super().__init__(
            **_options(settings, purpose),
            enable_idempotence=True,
            acks="all",
            compression_type=None if self.compression == "none" else self.compression,
            max_batch_size=_BATCH_BYTES,
            max_request_size=MAX_RECORD_BYTES,
            **options,
        )

    @contextlib.asynccontextmanager
    async def sending(self, timeout: float | None = None) -> AsyncIterator[None]:
        """Is the `broker_call` for a block that sends. It raises CompressionError if a new producer may do better."""
        async with broker_call(self.settings, timeout):
            try:
                yield
            except _COMPRESSION_REFUSALS as error:
                if self.compression == "none":
                    raise
                note_refusal(self.settings, self.compression)
                raise CompressionError(f"Kafka at {self.settings.kafka} refuses {self.compression}.") from error


def new_consumer(
    settings: KafkaSettings, purpose: str, *, wait_ms: int = FETCH_WAIT_MS, **options: Any
) -> AIOKafkaConsumer:
    """Returns a consumer that is not started.

    A seek takes effect only after the fetch in flight, which an idle broker holds for `wait_ms`.
    """
    return _aiokafka.Consumer(
        **_options(settings, purpose),
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        fetch_max_wait_ms=wait_ms,
        fetch_max_bytes=2 * MAX_RECORD_BYTES,
        max_partition_fetch_bytes=MAX_RECORD_BYTES,
        **options,
    )


async def discard(client: AIOKafkaProducer | AIOKafkaConsumer | AIOKafkaAdminClient) -> None:
    """Closes a client in any state, promptly. What a producer still holds is dropped."""
    if isinstance(client, AIOKafkaAdminClient):
        await _briefly(client.close())
    elif isinstance(client, AIOKafkaProducer):
        await _briefly(_aiokafka.halt(client))
        await _briefly(client.stop())
    elif not await _briefly(client.stop()):
        await _briefly(_aiokafka.close_connections(client))


async def _briefly(closing: Coroutine[Any, Any, None]) -> bool:
    """Gives a client a moment to close, and returns whether it did.

    That is a task of its own, because a consumer that stops in an outage raises CancelledError.
    """
    task = asyncio.create_task(closing)
    await asyncio.wait([task], timeout=_CLOSE_S)
    return not (task.cancel() or task.cancelled() or task.exception())
