"""Checks the brokers, the topics' settings, and this user's rights."""

import asyncio
from collections.abc import Iterator
from typing import Final

from runfold.cli.checks import CheckResult
from runfold.log.kafka.acls import Actor, rights
from runfold.log.kafka.clients import MAX_RECORD_BYTES
from runfold.log.kafka.errors import AccessError, BrokerError
from runfold.log.kafka.inspection import ClusterState, Topic, inspect_cluster
from runfold.log.kafka.settings import ROLES, KafkaSettings, Role
from runfold.log.kafka.topics import COSTS, describe_lack, omission_notes, planned

_DAY_MS: Final = 86_400_000
_CREATE: Final = "Run `runfold topics --apply` as an administrator, or give one the output of `runfold topics --shell`."
_ASK_PROVIDER: Final = "Look up the service's own value, and set it there if it can be changed."


def check_kafka(settings: KafkaSettings, actor: Actor | None, groups: list[str]) -> Iterator[CheckResult]:
    wanted = rights(settings, actor, groups) if actor else []
    try:
        seen = asyncio.run(inspect_cluster(settings, wanted))
    except BrokerError as error:
        remedy = None if isinstance(error, AccessError) else "Check RUNFOLD_KAFKA, and that the brokers are up."
        yield CheckResult("fault", "broker", str(error), remedy)
        return
    if seen.unreachable:
        detail = f"No connection to {', '.join(seen.unreachable)}, so the topics were not checked."
        yield CheckResult("fault", "broker", detail, "Check these brokers, and their advertised.listeners.")
        return
    yield from _brokers(settings, seen)
    to_create = [
        settings.topic(role) for role, failure in seen.absent.items() if settings.create_topics and not failure
    ]
    if to_create:
        yield CheckResult(
            "warning", "topics", f"Missing, and to be created on first use: {', '.join(to_create)}.", _CREATE
        )
    for note in omission_notes(settings, seen.omitted):
        yield CheckResult("warning", "topics", note, _ASK_PROVIDER)
    for role in ROLES:
        name = settings.topic(role)
        if role in seen.topics:
            yield from check_topic(settings, role, seen.topics[role], len(seen.brokers))
        elif name in to_create:
            continue
        elif role in seen.absent:
            yield CheckResult("fault", name, str(seen.absent[role] or "It does not exist."), _CREATE)
        elif not actor:
            is_vital = role in ("events", "control", "schemas")  # Every role uses these.
            remedy = (
                "Grant the ACLs that `runfold topics` prints." if is_vital else "Name a --role, which may not need it."
            )
            yield CheckResult("fault" if is_vital else "warning", name, "This user may not see it.", remedy)
    for right in seen.denied:
        detail = f"This user lacks {right.operation} on the {right.resource} {right.name}{'*' * right.is_prefix}."
        yield CheckResult("fault", "acls", detail, f"Grant what `runfold topics` prints for the {actor} role.")
    if actor and not seen.denied:
        yield CheckResult("ok", "acls", f"None that the {actor} role needs is seen to be missing.")


def _brokers(settings: KafkaSettings, seen: ClusterState) -> Iterator[CheckResult]:
    how = " with ".join(filter(None, (settings.security_protocol, settings.kafka_sasl)))
    yield CheckResult("ok", "broker", f"Connected to {', '.join(seen.brokers)} over {how}.")
    if settings.kafka_sasl and not settings.uses_tls:
        yield CheckResult(
            "warning", "broker", "Credentials and prompts travel unencrypted.", "Unset RUNFOLD_KAFKA_TLS."
        )
    if len(seen.brokers) < 3:
        detail = "With fewer than 3 brokers, the loss of one can lose acknowledged events."
        yield CheckResult("warning", "broker", detail, "In production, run at least 3.")


def check_topic(settings: KafkaSettings, role: Role, topic: Topic, brokers: int) -> list[CheckResult]:
    if found := list(_problems(settings, role, topic, brokers)):
        return found
    detail = f"Partitions: {topic.partitions}, replicas: {topic.replicas}, {_kept(topic.configs or {})}."
    return [CheckResult("ok", settings.topic(role), detail)]


def _kept(configs: dict[str, str]) -> str:
    if "delete" not in configs.get("cleanup.policy", "delete"):
        return "compacted"
    retention = int(configs.get("retention.ms", -1))
    return "kept for ever" if retention < 0 else f"kept for {retention / _DAY_MS:.4g} days"


def _problems(settings: KafkaSettings, role: Role, topic: Topic, brokers: int) -> Iterator[CheckResult]:
    name, plan = settings.topic(role), planned(settings, role, brokers)

    def alter(key: str, value: object = None) -> str:
        change = f"--topic {name} --add-config {key}={plan.topic_configs[key] if value is None else value}"
        return f"kafka-configs.sh --bootstrap-server {settings.kafka} --alter {change}"

    if topic.leaderless:
        yield CheckResult("fault", name, f"Partitions {topic.leaderless} have no leader.", "Bring their brokers back.")
    if topic.replicas < plan.replication_factor:
        remedy = f"Add replicas with kafka-reassign-partitions.sh, or accept it: RUNFOLD_REPLICATION={topic.replicas}."
        yield CheckResult("fault", name, f"Its replication is {topic.replicas}, not {plan.replication_factor}.", remedy)
    if topic.configs is None:
        detail = "It exists. Its settings were not checked, since this user lacks DescribeConfigs."
        yield CheckResult("warning", name, detail, "Run the doctor as an operator too.")
        return
    withheld = [key for key in COSTS if key in plan.topic_configs and key not in topic.configs]
    if costs := describe_lack(role, withheld):
        yield CheckResult(
            "warning", name, f"The broker does not report every setting. {' '.join(costs)}", _ASK_PROVIDER
        )
    configs = plan.topic_configs | topic.configs
    if (lag := "max.compaction.lag.ms") in plan.topic_configs and int(configs[lag]) > int(plan.topic_configs[lag]):
        detail = f"{lag} is unset or above {int(plan.topic_configs[lag]) // _DAY_MS} days, so {COSTS[lag]}."
        yield CheckResult("warning", name, detail, alter(lag))
    least, safe = int(configs["min.insync.replicas"]), 2 if topic.replicas >= 3 else 1
    if least > topic.replicas:
        detail = f"min.insync.replicas is {least}, above its replication of {topic.replicas}: writes can be refused."
        yield CheckResult("fault", name, detail, alter("min.insync.replicas", safe))
    elif least < safe:
        detail = f"min.insync.replicas is {least}, so an acknowledged event may be on one broker only."
        yield CheckResult("fault", name, detail, alter("min.insync.replicas", safe))
    elif topic.in_sync < topic.replicas:
        detail = f"Only {topic.in_sync} of {topic.replicas} replicas are in sync, and a write needs {least}."
        yield CheckResult(
            "fault" if topic.in_sync < least else "warning", name, detail, "Bring the other brokers back."
        )
    if configs.get("unclean.leader.election.enable") == "true":
        detail = "A replica that lacks acknowledged records may become its leader."
        yield CheckResult("fault", name, detail, alter("unclean.leader.election.enable", "false"))
    if int(configs["max.message.bytes"]) < MAX_RECORD_BYTES:
        detail = f"It refuses records over {configs['max.message.bytes']} bytes, and ours reach {MAX_RECORD_BYTES}."
        yield CheckResult("fault", name, detail, alter("max.message.bytes"))
    policy, wanted = configs["cleanup.policy"], plan.topic_configs["cleanup.policy"]
    if {part.strip() for part in policy.split(",")} != {wanted}:
        harm = "only the last record of each run survives" if wanted == "delete" else "retention deletes current values"
        yield CheckResult("fault", name, f"cleanup.policy is {policy}, not {wanted}: {harm}.", alter("cleanup.policy"))
    if wanted == "delete":
        if 0 <= int(configs["retention.ms"]) < int(plan.topic_configs["retention.ms"]):
            kept = _kept({"retention.ms": configs["retention.ms"]})
            detail = f"Records are {kept}, and RUNFOLD_TOPIC_RETENTION_DAYS is {settings.topic_retention_days:g}."
            yield CheckResult("fault", name, detail, alter("retention.ms"))
        if int(configs["retention.bytes"]) >= 0:
            detail = f"Past {configs['retention.bytes']} bytes in a partition, records are deleted before their time."
            yield CheckResult("warning", name, detail, alter("retention.bytes"))
