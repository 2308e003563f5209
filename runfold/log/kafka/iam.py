"""The roles' rights as IAM policies for Amazon MSK, which ignores Kafka's ACLs for IAM identities."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Final

from runfold.log.kafka.acls import Operation, Resource, Right
from runfold.log.kafka.settings import ROLES, KafkaSettings

# In IAM no action implies another.
_ACTIONS: Final[Mapping[tuple[Resource, Operation], tuple[str, ...]]] = {
    ("topic", "Read"): ("DescribeTopic", "ReadData"),
    ("topic", "Write"): ("DescribeTopic", "WriteData"),
    ("topic", "DescribeConfigs"): ("DescribeTopic", "DescribeTopicDynamicConfiguration"),
    ("group", "Read"): ("DescribeGroup", "AlterGroup"),
    ("transactional-id", "Write"): ("DescribeTransactionalId", "AlterTransactionalId"),
}


def policy(cluster_arn: str, rights: Iterable[Right]) -> dict[str, Any]:
    """Returns the policy that allows what these ACLs do."""
    resources: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for right in rights:
        name = right.name + "*" * right.is_prefix
        resources[_ACTIONS[right.resource, right.operation]].append(_arn(cluster_arn, right.resource, name))
    writes = _ACTIONS["topic", "Write"] in resources
    return _document({("Connect", "WriteDataIdempotently") if writes else ("Connect",): [cluster_arn], **resources})


def creation_policy(cluster_arn: str, settings: KafkaSettings) -> dict[str, Any]:
    """Returns the policy that `runfold topics --apply` needs."""
    topics = [_arn(cluster_arn, "topic", settings.topic(role)) for role in ROLES]
    return _document({("Connect",): [cluster_arn], ("DescribeTopic", "CreateTopic"): topics})


def _arn(cluster_arn: str, resource: Resource, name: str) -> str:
    return f"{cluster_arn.replace(':cluster/', f':{resource}/')}/{name}"


def _document(resources: Mapping[tuple[str, ...], list[str]]) -> dict[str, Any]:
    statements = [
        {"Effect": "Allow", "Action": [f"kafka-cluster:{action}" for action in actions], "Resource": arns}
        for actions, arns in resources.items()
    ]
    return {"Version": "2012-10-17", "Statement": statements}
