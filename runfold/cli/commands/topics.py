"""`runfold topics`."""

import re
from typing import Annotated

import typer

from runfold.cli import options


def _principals(values: list[str] | None) -> list[str] | None:
    for value in values or []:
        if not (re.fullmatch(r"\w+:\S(?:.{0,998}\S)?", value) and value.isprintable()):
            raise typer.BadParameter(f"{value!r} is not a principal, such as User:alice or User:CN=alice.")
    return values


def _groups(values: list[str] | None) -> list[str] | None:
    for value in values or []:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", value):
            raise typer.BadParameter(f"{value!r} is not a name of letters, digits, dots, dashes and underscores.")
    return values


def _cluster_arn(value: str | None) -> str | None:
    if value is not None and not re.fullmatch(
        r"arn:aws[a-z-]*:kafka:[a-z0-9-]+:[0-9]{12}:cluster/[\w-]+/[\w-]+", value
    ):
        raise typer.BadParameter("It is a cluster's ARN, as arn:aws:kafka:REGION:ACCOUNT:cluster/NAME/UUID.")
    return value


_Principals = Annotated[
    list[str] | None,
    typer.Option(callback=_principals, metavar="PRINCIPAL", help="Who has this role, as User:NAME. Repeatable."),
]


def topics(
    application: _Principals = None,
    resuming_application: _Principals = None,
    worker: _Principals = None,
    server: _Principals = None,
    subscriber: _Principals = None,
    operator: _Principals = None,
    subscriber_group: Annotated[
        list[str] | None,
        typer.Option(callback=_groups, metavar="GROUP", help="One for each --subscriber, in the same order."),
    ] = None,
    shell: Annotated[bool, typer.Option("--shell", help="Print a kafka-topics.sh and kafka-acls.sh script.")] = False,
    iam: Annotated[
        str | None,
        typer.Option(callback=_cluster_arn, metavar="ARN", help="Print each role's IAM policy for this MSK cluster."),
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Create the missing topics, and grant the ACLs.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print or create the Kafka topics, and the least ACLs for each role.

    Without --apply no broker is asked. With it, a topic that exists is left as it is, and only the principals that
    are named get ACLs. A resuming application is one that resumes tool loops or runs handlers, and so reads events.
    """
    if shell and (apply or as_json):
        raise typer.BadParameter("It cannot be combined with --apply or --json.", param_hint="'--shell'")
    if iam and any((shell, apply, application, resuming_application, worker, server, subscriber, operator)):
        raise typer.BadParameter("It prints every role, and takes only --subscriber-group.", param_hint="'--iam'")
    if not iam and len(subscriber or []) != len(subscriber_group or []):
        raise typer.BadParameter("Give one for each --subscriber.", param_hint="'--subscriber-group'")

    from runfold.cli.topic_plan import RoleGrant, TopicPlan
    from runfold.settings import Settings

    if iam:
        TopicPlan(Settings.load(), []).print_policies(iam, subscriber_group or [])
        return
    grants = [
        *(RoleGrant("application", each) for each in application or []),
        *(RoleGrant("resuming-application", each) for each in resuming_application or []),
        *(RoleGrant("worker", each) for each in worker or []),
        *(RoleGrant("server", each) for each in server or []),
        *(RoleGrant("subscriber", *pair) for pair in zip(subscriber or [], subscriber_group or [], strict=True)),
        *(RoleGrant("operator", each) for each in operator or []),
    ]
    plan = TopicPlan(Settings.load(), grants)
    if apply:
        plan.apply(as_json=as_json)
    elif shell:
        plan.print_script()
    else:
        plan.print(as_json=as_json)
