"""Defines the topics, and creates those that are missing."""

import itertools
import logging
from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from runfold.log.kafka import _aiokafka
from runfold.log.kafka.clients import MAX_RECORD_BYTES, administering
from runfold.log.kafka.errors import AccessError, BrokerError
from runfold.log.kafka.settings import ROLES, KafkaSettings, Role

logger: Final = logging.getLogger("runfold")

_COMPACTED: Final = frozenset({"runs", "control", "schemas", "evaluations"})
_PARTITIONED: Final = frozenset({"events", "webhooks", "runs"})
_DAY_MS: Final = 86_400_000
_LONGEST_UNCOMPACTED_MS: Final = 7 * _DAY_MS
_PRINTED: Final = "`runfold topics` prints the topics and ACLs to ask for."
_SETTINGS_REFUSED: Final = (
    errors.InvalidConfigurationError.errno,
    errors.PolicyViolationError.errno,
    errors.InvalidRequestError.errno,
)

COSTS: Final[Mapping[str, str]] = {
    "max.compaction.lag.ms": "a forgotten or pruned run's snapshots may stay in the topic for any length of time",
    "retention.bytes": "records may be deleted early, when a partition reaches the broker's limit on its size",
    "max.message.bytes": "the broker may refuse large events, whose runs then show a gap",
    "min.insync.replicas": "the broker's default decides whether an acknowledged record is on more than one broker",
    "retention.ms": "the broker's default decides how long workers may be down before records are lost",
}
"""The settings that a topic can do without, the least needed first, and what the lack of each costs.

`cleanup.policy` is not one: the wrong policy deletes events or controls.
"""


class Creation(NamedTuple):
    failures: dict[Role, BrokerError]
    omitted: dict[Role, list[str]]
    """The settings that the broker refused, for the topics that it took without them."""


def describe_lack(role: Role, names: Collection[str]) -> list[str]:
    """Returns a sentence for each of these settings that matters to the topic. A compacted one has no retention."""
    relevant = (name for name in names if not (role in _COMPACTED and name.startswith("retention.")))
    return [f"Without {name}, {COSTS[name]}." for name in relevant]


def planned(settings: KafkaSettings, role: Role, brokers: int) -> NewTopic:
    """Returns the topic to create for a role.

    Nothing that decides whether a record is kept is left to the broker's defaults.
    """
    replication = settings.replication or min(3, brokers)
    is_compacted = role in _COMPACTED
    configs = {
        "cleanup.policy": "compact" if is_compacted else "delete",
        "retention.ms": -1 if is_compacted else max(round(settings.topic_retention_days * _DAY_MS), 1),
        "retention.bytes": -1,
        "min.insync.replicas": 2 if replication >= 3 else 1,
        "max.message.bytes": MAX_RECORD_BYTES,
    }
    if role == "runs":  # Or a tombstone might never take the snapshots before it along.
        configs["max.compaction.lag.ms"] = _LONGEST_UNCOMPACTED_MS
    partitions = settings.partitions if role in _PARTITIONED else 1
    return NewTopic(settings.topic(role), partitions, replication, None, {k: str(v) for k, v in configs.items()})


async def ensure_topics(settings: KafkaSettings, needed: Collection[Role]) -> None:
    """Creates all the missing topics, if a needed one is among them. A topic that exists is left as it is."""
    async with administering(settings) as admin:
        if not (lacking := await missing_topics(settings, admin, needed)):
            return
        if not settings.create_topics:
            raise BrokerError(
                f"Kafka at {settings.kafka} has no topic {settings.topic(lacking[0])} that this user may see, "
                f"and RUNFOLD_CREATE_TOPICS is off. {_PRINTED}"
            )
        failures, omitted = await create_topics(settings, admin, await missing_topics(settings, admin))
    for note in omission_notes(settings, omitted):
        logger.warning("%s", note)
    for role in lacking:
        if role in failures:
            raise failures[role]


async def missing_topics(
    settings: KafkaSettings, admin: AIOKafkaAdminClient, roles: Collection[Role] = ROLES
) -> list[Role]:
    """Returns the roles whose topics do not exist, or are hidden from this user. A broker may log each hidden one."""
    existing = await _aiokafka.visible_topics(admin, [settings.topic(role) for role in roles])
    return [role for role in ROLES if role in roles and settings.topic(role) not in existing]


async def create_topics(
    settings: KafkaSettings, admin: AIOKafkaAdminClient, roles: Collection[Role], *, pretend: bool = False
) -> Creation:
    """Creates each topic with as many of its settings as the broker takes. With `pretend` it creates none.

    A refusal need not name the setting, so they are left out in turn: one at a time, then two, and so on.
    """
    result = Creation({}, {})
    if not roles:
        return result
    brokers = len(_aiokafka.brokers_of(admin))
    pending = {settings.topic(role): role for role in roles}
    for left_out in (each for count in range(len(COSTS) + 1) for each in itertools.combinations(COSTS, count)):
        plans = [planned(settings, role, brokers) for role in pending.values()]
        if not (plans := [plan for plan in plans if plan.topic_configs.keys() >= set(left_out)]):
            continue
        for plan, setting in itertools.product(plans, left_out):
            del plan.topic_configs[setting]
        for name, code, *message in (await admin.create_topics(plans, validate_only=pretend)).topic_errors:
            role = pending[name]
            if code in _SETTINGS_REFUSED:
                result.failures.setdefault(role, _refusal(settings, name, code, *message))
                continue
            del pending[name]
            result.failures.pop(role, None)
            if code not in (0, errors.TopicAlreadyExistsError.errno):
                result.failures[role] = _refusal(settings, name, code, *message)
            elif left_out and not code:
                result.omitted[role] = list(left_out)
        if not pending:
            break
    return result


def omission_notes(settings: KafkaSettings, omitted: Mapping[Role, list[str]]) -> list[str]:
    """Returns a note for each refused setting that costs something, with the topics that lack it."""
    notes = []
    for name in COSTS:
        roles = [role for role in ROLES if name in omitted.get(role, ()) and describe_lack(role, [name])]
        if roles:
            topics = ", ".join(map(settings.topic, roles))
            notes.append(f"Kafka refuses {name} for {topics}. Without it, {COSTS[name]}.")
    return notes


def _refusal(settings: KafkaSettings, topic: str, code: int, message: str | None = None) -> BrokerError:
    lead = f"Kafka at {settings.kafka} has no topic {topic}"
    if code == errors.TopicAuthorizationFailedError.errno:
        return AccessError(f"{lead} that this user may see or create. {_PRINTED}")
    cause = (message or errors.for_code(code).__name__).rstrip(".")
    return BrokerError(
        f"{lead}, and will not create it: {cause}. Create it, or check RUNFOLD_PARTITIONS and RUNFOLD_REPLICATION."
    )
