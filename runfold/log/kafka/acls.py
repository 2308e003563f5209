"""The least that each kind of process must be allowed, and granting it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Final, Literal, NamedTuple, get_args

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient

from runfold.log.kafka import _aiokafka
from runfold.log.kafka.errors import AccessError, BrokerError
from runfold.log.kafka.settings import ROLES, KafkaSettings, Role

Actor = Literal["application", "resuming-application", "worker", "server", "subscriber", "operator"]
Resource = Literal["topic", "group", "transactional-id"]
Operation = Literal["Read", "Write", "Describe", "DescribeConfigs"]
"""Read and Write imply Describe, and Write on a topic allows an idempotent producer."""

ACTORS: Final[tuple[Actor, ...]] = get_args(Actor)

# The numbers of Kafka's protocol.
OPERATION_CODES: Final[Mapping[Operation, int]] = {"Read": 3, "Write": 4, "Describe": 8, "DescribeConfigs": 10}
_RESOURCE_CODES: Final[Mapping[Resource, int]] = {"topic": 2, "group": 3, "transactional-id": 5}
_LITERAL, _PREFIXED, _ALLOW = 3, 4, 3

_ON_TOPICS: Final[Mapping[Actor, Mapping[Operation, tuple[Role, ...]]]] = {
    "application": {"Read": ("control", "schemas"), "Write": ("events", "schemas")},
    # A tool loop or a handler resumes from its run's events.
    "resuming-application": {"Read": ("events", "control", "schemas"), "Write": ("events", "schemas")},
    # A worker writes to the events topic when it expires a run or links a webhook, and reads back what it publishes.
    "worker": {
        "Read": ("events", "webhooks", "quarantine", "runs", "control", "schemas"),
        "Write": ("events", "quarantine", "runs", "schemas"),
    },
    # It receives webhooks, joins them to runs, and quarantines those of unknown types. Its API allows types and
    # releases records, which are controls. Its console reads evaluations, which first moves any old ones.
    "server": {
        "Read": ("events", "webhooks", "control", "schemas", "evaluations"),
        "Write": ("events", "webhooks", "quarantine", "control", "schemas", "evaluations"),
    },
    "subscriber": {"Read": ("events", "runs", "control", "schemas")},
    "operator": {
        "Read": ROLES,  # `forget` counts what each topic still holds.
        "Write": ("events", "control", "schemas", "evaluations"),
        "DescribeConfigs": ROLES,
    },
}


class Right(NamedTuple):
    operation: Operation
    resource: Resource
    name: str
    is_prefix: bool = False


def rights(settings: KafkaSettings, actor: Actor, groups: Collection[str] = ()) -> list[Right]:
    """Returns the least rights that the actor needs. `groups` are a subscriber's own."""
    needed = [
        Right(operation, "topic", settings.topic(role))
        for operation, roles in _ON_TOPICS[actor].items()
        for role in roles
    ]
    if actor == "worker":
        needed.append(Right("Read", "group", settings.worker_group))
        needed.append(Right("Write", "transactional-id", f"{settings.worker_group}.{settings.topic('events')}.", True))
    if actor == "subscriber":
        needed += [Right("Read", "group", group) for group in groups]
    return needed


async def grant(settings: KafkaSettings, admin: AIOKafkaAdminClient, principal: str, granted: Iterable[Right]) -> None:
    """Grants the rights, from any host. Granting a right twice changes nothing."""
    for right in granted:
        code, message = await _aiokafka.create_acl(
            admin,
            *(_RESOURCE_CODES[right.resource], right.name, _PREFIXED if right.is_prefix else _LITERAL),
            *(principal, "*", OPERATION_CODES[right.operation], _ALLOW),
        )
        lead = f"Kafka at {settings.kafka} will not grant {right.operation} on {right.name} to {principal}"
        if code == errors.ClusterAuthorizationFailedError.errno:
            raise AccessError(f"{lead}: that takes Alter on the cluster. Give an administrator the output of --shell.")
        if code == errors.SecurityDisabled.errno:
            raise BrokerError(f"{lead}: it has no authorizer, and so needs no ACLs. Name no principal.")
        if code:
            raise BrokerError(f"{lead}: {(message or errors.for_code(code).__name__).rstrip('.')}.")
