"""What a cluster has and allows, as one user sees it. Nothing of ours is created or changed."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, Final

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from runfold.log.kafka import _aiokafka
from runfold.log.kafka.acls import OPERATION_CODES, Operation, Right
from runfold.log.kafka.clients import administering
from runfold.log.kafka.errors import BrokerError
from runfold.log.kafka.settings import ROLES, KafkaSettings, Role
from runfold.log.kafka.topics import create_topics

_CONNECT_S: Final = 5.0
_DENIED: Final = (errors.GroupAuthorizationFailedError.errno, errors.TransactionalIdAuthorizationFailed.errno)


@dataclass(frozen=True)
class Topic:
    partitions: int
    replicas: int
    """The fewest of any partition, as is `in_sync`."""
    in_sync: int
    leaderless: list[int]
    allowed: frozenset[Operation]
    configs: dict[str, str] | None
    """None if this user may not read them."""


@dataclass(frozen=True)
class ClusterState:
    brokers: list[str]
    unreachable: list[str]
    topics: dict[Role, Topic]
    absent: dict[Role, BrokerError | None]
    """Each with the reason why this user could not create it, if there is one. The other topics are hidden."""
    denied: list[Right]
    """Those of the rights that were asked about which this user lacks."""
    omitted: dict[Role, list[str]] = field(default_factory=dict)
    """The settings that the broker would refuse for the absent topics."""


async def inspect_cluster(settings: KafkaSettings, wanted: list[Right]) -> ClusterState:
    roles = {settings.topic(role): role for role in ROLES}
    async with administering(settings) as admin:
        brokers = _aiokafka.brokers_of(admin)
        reached = [node for node in brokers if await _answers(admin, node)]
        unreachable = sorted(address for node, address in brokers.items() if node not in reached)
        if not reached:
            raise BrokerError(
                f"Kafka at {settings.kafka} answers, but the addresses that it gives out do not: "
                f"{', '.join(unreachable)}. Check the brokers' advertised.listeners, and their certificates' names."
            )
        if unreachable:  # The admin client picks brokers at random, and would fail on these.
            return ClusterState(sorted(brokers.values()), unreachable, {}, {}, [])
        described = await _aiokafka.describe_topics(admin, [*roles])
        present = [each for each in described if each["partitions"]]
        configs = await configs_of(admin, [each["name"] for each in present])
        topics = {roles[each["name"]]: _topic(each, configs.get(each["name"])) for each in present}
        absent = [
            roles[each["name"]] for each in described if each["error"] == errors.UnknownTopicOrPartitionError.errno
        ]
        failures, omitted = await create_topics(settings, admin, absent if settings.create_topics else [], pretend=True)
        denied = []
        for right in wanted:
            if right.resource != "topic":
                is_allowed = await _may_describe(admin, right)
            elif topic := topics.get(roles[right.name]):
                is_allowed = right.operation in topic.allowed
            else:
                is_allowed = roles[right.name] in absent
            if not is_allowed:
                denied.append(right)
    reasons = {role: failures.get(role) for role in absent}
    return ClusterState(sorted(brokers.values()), [], topics, reasons, denied, omitted)


async def _answers(admin: AIOKafkaAdminClient, node: int) -> bool:
    try:
        return await asyncio.wait_for(_aiokafka.connect_to(admin, node), _CONNECT_S)
    except TimeoutError:
        return False


async def configs_of(admin: AIOKafkaAdminClient, names: list[str]) -> dict[str, dict[str, str]]:
    replies = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name) for name in names])
    return {
        name: {entry[0]: entry[1] for entry in entries if entry[1] is not None}
        for reply in replies
        for code, _, _, name, entries in reply.resources
        if not code
    }


async def _may_describe(admin: AIOKafkaAdminClient, right: Right) -> bool:
    """Returns whether this user may describe a group or a transactional id.

    Trying the right itself would join the group, or fence a live worker.
    """
    key = right.name + "0" * right.is_prefix
    return await _aiokafka.find_coordinator(admin, key, is_transactional=right.resource != "group") not in _DENIED


def _topic(described: dict[str, Any], configs: dict[str, str] | None) -> Topic:
    partitions, bits = described["partitions"], described["operations"]
    return Topic(
        partitions=len(partitions),
        replicas=min(len(each["replicas"]) for each in partitions),
        in_sync=min(len(each["in_sync"]) for each in partitions),
        leaderless=sorted(each["number"] for each in partitions if each["leader"] < 0),
        # A negative number means that the broker does not say.
        allowed=frozenset(name for name, code in OPERATION_CODES.items() if bits < 0 or bits >> code & 1),
        configs=configs,
    )
