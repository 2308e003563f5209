"""The topics and ACLs that a cluster needs: as tables, as JSON, as a script, as IAM policies, or carried out."""

import asyncio
import shlex
from collections import defaultdict
from typing import Any, Final, NamedTuple

from runfold.cli.output import terminal
from runfold.cli.output.layout import Column, table
from runfold.log.kafka import iam
from runfold.log.kafka.acls import ACTORS, Actor, Operation, Resource, Right, grant, rights
from runfold.log.kafka.clients import administering
from runfold.log.kafka.settings import ROLES, Role
from runfold.log.kafka.topics import create_topics, missing_topics, omission_notes, planned
from runfold.settings import Settings, SettingsError

_ASSUMED_BROKERS: Final = 3


class RoleGrant(NamedTuple):
    actor: Actor
    principal: str | None = None
    group: str = "ITS-OWN-GROUP"


class TopicPlan:
    def __init__(self, settings: Settings, grants: list[RoleGrant]) -> None:
        self._settings, self._grants = settings, grants
        self._topics = [planned(settings, role, _ASSUMED_BROKERS) for role in ROLES]

    def _rights(self, wanted: RoleGrant) -> list[Right]:
        return rights(self._settings, wanted.actor, [wanted.group])

    def _bundled(self, wanted: RoleGrant) -> dict[tuple[Operation, Resource, bool], list[str]]:
        names = defaultdict(list)
        for right in self._rights(wanted):
            names[right.operation, right.resource, right.is_prefix].append(right.name)
        return names

    def _acls(self, grants: list[RoleGrant]) -> list[dict[str, Any]]:
        return [
            {"role": each.actor, "principal": each.principal, **right._asdict()}
            for each in grants
            for right in self._rights(each)
        ]

    def print(self, *, as_json: bool) -> None:
        grants = self._grants or [RoleGrant(actor) for actor in ACTORS]
        topics = [
            {
                "name": each.name,
                "partitions": each.num_partitions,
                "replication": each.replication_factor,
                "configs": each.topic_configs,
            }
            for each in self._topics
        ]
        if as_json:
            terminal.print_json({"topics": topics, "acls": self._acls(grants)})
            return
        table(
            [Column("TOPIC"), Column("PARTITIONS", numeric=True), Column("REPLICAS", numeric=True), Column("CONFIGS")],
            (
                [each["name"], str(each["partitions"]), str(each["replication"]), " ".join(_pairs(each["configs"]))]
                for each in topics
            ),
        )
        terminal.say()
        table(
            [Column("WHO"), Column("MAY"), Column("ON"), Column("NAMED")],
            (
                [each.principal or each.actor, operation, resource + " prefix" * is_prefix, ", ".join(names)]
                for each in grants
                for (operation, resource, is_prefix), names in self._bundled(each).items()
            ),
        )

    def print_script(self) -> None:
        servers = shlex.quote(self._settings.kafka) if self._settings.kafka else '"${RUNFOLD_KAFKA:?}"'
        lines = ["#!/bin/sh", "# Arguments go to each command, as in: --command-config admin.properties", "set -e"]

        def command(tool: str, words: list[str]) -> None:
            lines.append(f'{tool} --bootstrap-server {servers} "$@" {shlex.join(words)}')

        for topic in self._topics:
            words = ["--create", "--if-not-exists", f"--topic={topic.name}", f"--partitions={topic.num_partitions}"]
            words.append(f"--replication-factor={topic.replication_factor}")
            command("kafka-topics.sh", words + [f"--config={pair}" for pair in _pairs(topic.topic_configs)])
        for each in self._grants:
            lines.append(f"# {each.actor}")
            for (operation, resource, is_prefix), names in self._bundled(each).items():
                words = ["--add", f"--allow-principal={each.principal}", f"--operation={operation}"]
                words += ["--resource-pattern-type=prefixed"] * is_prefix
                command("kafka-acls.sh", words + [f"--{resource}={name}" for name in names])
        if not self._grants:
            lines.append("# For ACLs, name principals with --application, --worker, --subscriber or --operator.")
        for line in lines:
            terminal.say(line)

    def print_policies(self, cluster_arn: str, groups: list[str]) -> None:
        """Prints an IAM policy for each role. `groups` are the subscribers'."""
        groups = groups or [RoleGrant("subscriber").group]
        policies = {str(actor): iam.policy(cluster_arn, rights(self._settings, actor, groups)) for actor in ACTORS}
        terminal.print_json(policies | {"administrator": iam.creation_policy(cluster_arn, self._settings)})

    def apply(self, *, as_json: bool) -> None:
        if not self._settings.kafka:
            raise SettingsError("Set RUNFOLD_KAFKA to the cluster in which to create the topics.")
        created, omitted = asyncio.run(self._carry_out())
        made = [self._settings.topic(role) for role in created]
        kept = [self._settings.topic(role) for role in ROLES if role not in created]
        if as_json:
            lacks = {self._settings.topic(role): names for role, names in omitted.items()}
            terminal.print_json({"created": made, "existing": kept, "omitted": lacks, "acls": self._acls(self._grants)})
            return
        if made:
            terminal.paragraph(f"Created {', '.join(made)}.")
        for note in omission_notes(self._settings, omitted):
            terminal.paragraph(note)
        if kept:
            terminal.paragraph(f"Left as they are: {', '.join(kept)}. `runfold doctor` checks their settings.")
        for each in self._grants:
            terminal.paragraph(f"Granted {each.principal} the {len(self._rights(each))} ACLs of the {each.actor} role.")

    async def _carry_out(self) -> tuple[list[Role], dict[Role, list[str]]]:
        """Returns the topics that it created, and the settings that they lack."""
        async with administering(self._settings) as admin:
            missing = await missing_topics(self._settings, admin)
            failures, omitted = await create_topics(self._settings, admin, missing)
            if failures:
                raise next(iter(failures.values()))
        for each in self._grants:
            async with administering(self._settings) as admin:
                await grant(self._settings, admin, str(each.principal), self._rights(each))
        return missing, omitted


def _pairs(configs: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in configs.items()]
