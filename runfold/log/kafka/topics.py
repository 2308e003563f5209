"""The topics, and creating those that are missing."""

from collections.abc import Collection
from typing import Final

from aiokafka import errors
from aiokafka.admin import NewTopic

from runfold.log.kafka.clients import MAX_RECORD_BYTES, BrokerError, discard, exchange, new_admin
from runfold.log.kafka.settings import ROLES, KafkaSettings, Role

_COMPACTED: Final = frozenset({"runs", "control", "schemas"})
_PARTITIONED: Final = frozenset({"events", "webhooks", "runs"})
_DAY_MS: Final = 86_400_000


def planned(settings: KafkaSettings, role: Role, brokers: int) -> NewTopic:
    """Nothing that decides whether a record is kept is left to the broker's defaults."""
    replication = settings.replication or min(3, brokers)
    is_compacted = role in _COMPACTED
    configs = {
        "cleanup.policy": "compact" if is_compacted else "delete",
        "retention.ms": -1 if is_compacted else max(round(settings.retention_days * _DAY_MS), 1),
        "retention.bytes": -1,
        "min.insync.replicas": 2 if replication >= 3 else 1,
        "max.message.bytes": MAX_RECORD_BYTES,
    }
    partitions = settings.partitions if role in _PARTITIONED else 1
    return NewTopic(settings.topic(role), partitions, replication, None, {k: str(v) for k, v in configs.items()})


async def ensure_topics(settings: KafkaSettings, needed: Collection[Role]) -> None:
    """A topic that exists is left as it is. Failing to create one is an error only if the caller needs it."""
    admin = new_admin(settings)
    try:
        async with exchange(settings):
            await admin.start()
            # Asking for a topic by name would have some brokers create it, with their own defaults.
            existing = set(await admin.list_topics())
            if not (missing := [role for role in ROLES if settings.topic(role) not in existing]):
                return
            brokers = len((await admin.describe_cluster())["brokers"])
            response = await admin.create_topics([planned(settings, role, brokers) for role in missing])
    finally:
        await discard(admin)
    for name, code, *message in response.topic_errors:
        if code not in (0, errors.TopicAlreadyExistsError.errno) and name in map(settings.topic, needed):
            cause = str(next(iter(message), None) or errors.for_code(code).__name__).rstrip(".")
            raise BrokerError(
                f"Kafka at {settings.kafka} has no topic {name}, and will not create it: {cause}. "
                "Create it, or check RUNFOLD_PARTITIONS and RUNFOLD_REPLICATION."
            )
