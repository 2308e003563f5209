"""Forgets a run, a user or a tenant. Every step is safe to repeat, and their order makes a crash harmless:

1. What must be deleted at providers is noted, while the runs still say what that is.
2. Markers go to the control log. From here on every consumer forgets the runs, whatever becomes of this process.
3. The markers are carried out in the database, and this machine's files and the archive's segments are rewritten.
4. The providers are asked, and Kafka is read for what it still holds.
"""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from runfold.consumers.jobs.job import missing_key_message
from runfold.consumers.retention.markers import FORGET, Marker, apply_markers, marker_in
from runfold.log.control import MAX_REASON_CHARS, MAX_VALUE_CHARS
from runfold.log.kafka.loop import LoopThread
from runfold.log.local.erasure import EmbeddedFiles, erase_from_spool, scrub
from runfold.log.local.spool import Spool
from runfold.log.records import LogError
from runfold.ops.forget import provider_deletion
from runfold.ops.forget.archived import erase_from_store, unfolded_in_store, unreachable_stores
from runfold.ops.forget.selection import catch_up, objects_of, runs_of, tenants_of, with_children
from runfold.ops.forget.users import only_tenant, runs_of_user
from runfold.ops.forget.views import ForgetReport, HeldObject, RetainedRecords
from runfold.producers.privacy.redaction import redacted_reason
from runfold.projections.authority.kept_claims import KeptClaim, claims_of
from runfold.projections.store import tables
from runfold.projections.store.removal import (
    delivery_keys,
    forget_runs,
    forgotten_in,
    in_chunks,
    pruned_among,
    removals_in,
    user_digest,
)
from runfold.projections.store.writer import Store
from runfold.runtime.runtime import Runtime, UnknownRunError
from runfold.schemas import State
from runfold.schemas.errors import UsageError
from runfold.schemas.names import InvalidNameError, checked_name
from runfold.upstreams import Upstreams

_ENDED: Final = (State.COMPLETED, State.FAILED, State.CANCELLED, State.INCOMPLETE)
_MARKER_CHARS: Final = MAX_VALUE_CHARS // 2
_Item = TypeVar("_Item")


class _User(NamedTuple):
    tenant: str | None
    digest: str


@dataclass(frozen=True)
class _Plan:
    subject: str
    tenant: str | None
    """Set only if a whole tenant is forgotten."""
    user: _User | None
    until: int
    runs: dict[str, str | None]
    unmarked: dict[str, str | None]
    """The runs that no marker on this log names yet."""
    unended: list[str]
    webhook_keys: set[str]
    objects: list[HeldObject]
    claims: list[KeptClaim]
    may_be_pruned: bool
    """Retention may have taken runs that are meant, and with them all that named their objects."""


def forget(
    runtime: Runtime,
    run_id: str | None = None,
    *,
    tenant: str | None = None,
    user: str | None = None,
    no_tenant: bool = False,
    actor: str,
    reason: str,
    dry_run: bool = False,
    counts_kafka: bool = True,
    upstreams: Upstreams | None = None,
) -> ForgetReport:
    """Forgets a run with its children, or all the runs that a tenant has begun. It blocks, and cannot be undone.

    With both, the run must be that tenant's. With `user`, it forgets every run that the user has entered: in `tenant`,
    or with `no_tenant` among the runs that have none, or else in the only tenant that has such a user.

    To repeat it tries again whatever failed.
    """
    runtime.check_open()
    actor, reason = checked_name("actor", actor), checked_name("reason", reason, limit=MAX_REASON_CHARS)
    kept_reason = redacted_reason(reason, runtime.redactor)
    if run_id is None and tenant is None and user is None:
        raise InvalidNameError("Name the run, the user or the tenant to forget.")
    if run_id is not None and user is not None:
        raise UsageError("Name a run or a user to forget, and not both.")
    if no_tenant and (user is None or tenant is not None):
        raise UsageError("no_tenant goes with a user, in place of a tenant.")
    user = None if user is None else checked_name("user", user)
    run_id = None if run_id is None else checked_name("run id", run_id)
    tenant = None if tenant is None else checked_name("tenant", tenant)
    upstreams = Upstreams.from_environment() if upstreams is None else upstreams
    runtime.controls.sync()
    source, _ = catch_up(runtime)
    plan = _plan(runtime, run_id, tenant) if user is None else _plan_for_user(runtime, user, tenant, no_tenant)

    scrubbed: list[str] = []
    problems: list[str] = []
    kept = [each for each in plan.objects if each.path is None]
    if dry_run:
        asked = [each for each in plan.objects if each.path] + provider_deletion.pending(
            runtime.database, plan.subject, plan.runs
        )
        keyless = (each for each in asked if provider_deletion.upstream_of(each, upstreams) is None)
        problems += sorted({missing_key_message(each.credential, each.host) for each in keyless})
        problems += unreachable_stores(runtime.archive)
    else:
        provider_deletion.add_pending(runtime.database, plan.subject, plan.objects)
        for marker in _markers(plan):
            value = msgspec.json.encode(marker).decode()
            runtime.controls.set(FORGET, secrets.token_hex(8), value, actor=actor, reason=kept_reason)
        scrubbed, problems = _erase_locally(runtime, plan)
        problems += (left := erase_from_store(runtime.archive, source, runtime.controls.list(FORGET)))
        if plan.user and not left:
            problems += (left := unfolded_in_store(runtime.archive, source))
        if runtime.settings.archive_url and not left:
            scrubbed.append(runtime.settings.archive_url)
        asked = provider_deletion.delete_all(
            runtime.database, upstreams, provider_deletion.pending(runtime.database, plan.subject, plan.runs)
        )
        if failed := sum(each.outcome == "failed" for each in asked):
            problems.append(f"Not deleted at the provider: {failed} of {len(asked)} objects.")
    kafka, uncounted = _in_kafka(runtime, plan, counts_kafka) if runtime.settings.kafka else ([], [])
    return ForgetReport(
        dry_run=dry_run,
        run_ids=sorted(plan.runs),
        unended=plan.unended,
        objects=asked + kept,
        scrubbed=scrubbed,
        kafka=kafka,
        problems=problems,
        out_of_reach=[*uncounted, *_out_of_reach(runtime, plan)],
    )


def retry_deletions(runtime: Runtime, upstreams: Upstreams | None = None) -> list[HeldObject]:
    """Asks again for every object of a forgotten run that is not known to be deleted."""
    upstreams = Upstreams.from_environment() if upstreams is None else upstreams
    return provider_deletion.delete_all(runtime.database, upstreams, provider_deletion.pending(runtime.database))


def _plan(runtime: Runtime, run_id: str | None, tenant: str | None) -> _Plan:
    until = time.time_ns() // 1000
    with runtime.database.transaction() as connection:
        gone = forgotten_in(connection).runs
        runs = runs_of(connection, tenant or "") if run_id is None else tenants_of(connection, [run_id])
        if run_id is None:
            runs |= {each: owner for each, owner in gone.items() if owner == tenant}
        elif run_id in gone:
            runs[run_id] = gone[run_id]
        elif runs.get(run_id) is None and pruned_among(connection, [run_id]):
            if tenant is None:
                _check_children_of_pruned(connection, run_id)
            runs[run_id] = tenant
    if run_id is not None and (not runs or tenant not in (None, runs[run_id])):
        of_tenant = f" of the tenant {tenant!r}" if tenant else ""
        raise UnknownRunError(f"There is no run {run_id!r}{of_tenant} in {runtime.database}, so nothing was forgotten.")
    runs = with_children(runtime.database, runs)
    if run_id is None:
        return _plan_of(runtime, f"tenant:{tenant}", runs, until, tenant=tenant)
    for marker in _written_markers(runtime):
        if marker.root == run_id:  # The children that went with it before.
            runs |= dict.fromkeys(marker.runs, marker.tenant)
    return _plan_of(runtime, f"run:{run_id}", runs, until)


def _plan_for_user(runtime: Runtime, user: str, tenant: str | None, no_tenant: bool) -> _Plan:
    until = time.time_ns() // 1000
    with runtime.database.transaction() as connection:
        found = runs_of_user(connection, user, _written_markers(runtime))
    if tenant is None and not no_tenant:
        tenant = only_tenant(user, found)
    runs = with_children(runtime.database, {each: owner for each, owner in found.items() if owner == tenant})
    whose = _User(tenant, user_digest(user))
    return _plan_of(runtime, f"user:{whose.digest}:{tenant or ''}", runs, until, user=whose)


def _written_markers(runtime: Runtime) -> list[Marker]:
    return list(filter(None, map(marker_in, runtime.controls.list(FORGET))))


def _plan_of(
    runtime: Runtime,
    subject: str,
    runs: dict[str, str | None],
    until: int,
    *,
    tenant: str | None = None,
    user: _User | None = None,
) -> _Plan:
    column, marked = tables.runs.c, {run_id for marker in _written_markers(runtime) for run_id in marker.runs}
    unmarked = {each: owner for each, owner in runs.items() if each not in marked}
    with runtime.database.transaction() as connection:
        has_pruned = bool(removals_in(connection).prunes)
        keys, is_unended = delivery_keys(connection, runs), column.state.not_in(_ENDED) | (column.in_doubt > 0)
        unended = [
            each
            for some in in_chunks(sorted(runs))
            for each in connection.scalars(sa.select(column.run_id).where(column.run_id.in_(some), is_unended))
        ]
        claims = list(claims_of(connection, unmarked))
    objects = list(objects_of(runtime, sorted(runs), reads_all=tenant is None))
    return _Plan(subject, tenant, user, until, runs, unmarked, sorted(unended), keys, objects, claims, has_pruned)


def _check_children_of_pruned(connection: sa.Connection, run_id: str) -> None:
    """Raises if a pruned run has a child with a tenant. The run's own decides whether that goes too."""
    column = tables.runs.c
    query = sa.select(column.tenant).where(column.parent_run_id == run_id, column.tenant.is_not(None))
    if (tenant := connection.scalar(query.limit(1))) is not None:
        raise UnknownRunError(
            f"The run {run_id!r} was pruned, so its tenant is not known, and it has a child of the tenant {tenant!r}. "
            "Nothing was forgotten. Give the run's tenant too."
        )


def _markers(plan: _Plan) -> Iterator[Marker]:
    """Yields the plan's markers. Claims come first, while the runs' events still show them.

    The tenant's or the user's own comes last, so that those before it have cut its work into bounded transactions.
    """
    root = None if plan.tenant or plan.user else plan.subject.removeprefix("run:")
    user = plan.user.digest if plan.user else None
    yield from (Marker(claims=some) for some in _in_batches(plan.claims))
    for tenant in set(plan.unmarked.values()):
        theirs = sorted(each for each, owner in plan.unmarked.items() if owner == tenant)
        yield from (Marker(some, tenant, root=root, user=user) for some in _in_batches(theirs))
    if plan.tenant is not None:
        yield Marker([], plan.tenant, plan.until)
    if plan.user is not None:
        yield Marker([], plan.user.tenant, user=user, user_until=plan.until)


def _in_batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Yields the items in batches that each fit one marker."""
    some: list[_Item] = []
    size = 0
    for item in items:
        some.append(item)
        if (size := size + len(msgspec.json.encode(item)) + 1) > _MARKER_CHARS:
            yield some
            some, size = [], 0
    if some:
        yield some


def _erase_locally(runtime: Runtime, plan: _Plan) -> tuple[list[str], list[str]]:
    """Erases the runs here. Returns the files that were rewritten, and why any was not."""
    database, log = runtime.database, runtime.backend.log
    run_ids, keys = apply_markers(database, runtime.controls.list(FORGET))
    for some in in_chunks(plan.runs.keys() - plan.unmarked.keys()):  # A tool that was running may have ended since.
        with database.transaction(writes=True) as connection:
            forget_runs(database, connection, {each: plan.runs[each] for each in some}, plan.until)
    paths = [log.file.path]
    if isinstance(log, Spool):
        if log.file.path.exists():
            erase_from_spool(log, run_ids | plan.runs.keys())
    else:
        runtime.refresh()
        files = EmbeddedFiles(log)
        files.erase(run_ids | plan.runs.keys(), before=Store(database).positions(log.source()).get(0, 0))
        files.erase_deliveries(keys | plan.webhook_keys)
        paths.append(files.webhooks)
    if database.is_sqlite:
        paths.append(Path(database.url.database or ""))
    scrubbed, problems = [], []
    for path in filter(Path.exists, paths):
        try:
            scrub(path)
            scrubbed.append(str(path))
        except LogError as error:
            problems.append(f"{error} Deleted rows may linger in it.")
    return scrubbed, problems


def _in_kafka(runtime: Runtime, plan: _Plan, counts: bool) -> tuple[list[RetainedRecords], list[str]]:
    from runfold.ops.forget.kafka_records import count_records

    if not counts:
        return [], ["Kafka keeps their records for the retention of its topics. They were not counted."]
    with LoopThread("runfold-forget") as loop:
        counting = loop.submit(count_records(runtime.settings, plan.runs, plan.webhook_keys, plan.tenant, plan.until))
        try:
            held, uncounted = counting.result()
        except LogError as error:
            return [], [f"What Kafka holds was not counted. {error}"]
    if len(plan.unmarked) < len(plan.runs):
        uncounted.append("Webhooks in Kafka about runs that were forgotten before. Nothing now says which they are.")
    return held, uncounted


def _out_of_reach(runtime: Runtime, plan: _Plan) -> Iterator[str]:
    if left := [each for each in plan.objects if each.created and each.path is None]:
        kinds = ", ".join(sorted({f"{each.provider} {each.kind}" for each in left}))
        yield f"Not deleted, because runfold cannot delete it: {kinds}. The note of each such object says why."
    if plan.tenant and runtime.queries.runs(tenant=(trials := f"eval:{plan.tenant}"), limit=1):
        yield f"Trials of a corpus that names this tenant, and its fixtures. To forget the trials: --tenant {trials}"
    if plan.user:
        yield "The user's id where it is a label, a principal or an actor of other runs. A digest of it is kept."
    if plan.may_be_pruned:
        yield "Providers' objects of any of these runs, or of their descendants, that retention had already pruned."
    if "://" in (runtime.settings.archive_url or ""):
        yield "Earlier versions of the archive's segments, if the bucket keeps versions, deleted objects or replicas."
    yield "Exports, traces, backups, and whatever subscribers have copied."
    yield "What a provider keeps apart from its API, such as logs for abuse monitoring."
    if runtime.settings.kafka:
        yield "The spools of other machines. Events that arrive from them reach Kafka, and are not folded."
        yield "Mirrors of the topics, and tiered storage with settings of its own."
    elif runtime.settings.database_url:
        yield "The embedded logs of other machines that share this database. Run this on each."
    if not runtime.database.is_sqlite:
        yield "PostgreSQL's dead rows until it vacuums, its WAL, and its replicas' and archives' copies of that."
    for folder in sorted(runtime.settings.dir.glob("rebuild-*")):
        yield f"{folder}, the scratch database of a rebuild that is running or was killed."
    yield "Kept on purpose: the ids of the runs and their tenant, who forgot them and why, and the claims on effects."
