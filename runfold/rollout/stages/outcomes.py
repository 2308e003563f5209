"""Tells how one of the candidate's runs went, and whose fault it is if it went badly. An excuse covers one failure."""

import bisect
import functools
import json
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain, pairwise
from typing import Any, Final, Literal, NamedTuple

import sqlalchemy as sa

from runfold.projections.store import tables
from runfold.projections.store.authority_tables import attempts, operations
from runfold.projections.store.database import among
from runfold.projections.times import in_utc, to_datetime, to_micros
from runfold.projections.views.models import CallView, RunSummary, RunView, ToolUseView
from runfold.projections.views.queries import Queries
from runfold.projections.views.sides import is_among
from runfold.rollout.judges import as_the_candidate_left_it, basis_of
from runfold.rollout.stages.agreement import Writes, disagreement, unmatched_write
from runfold.rollout.stages.assignment import ATTACHED_LABEL, FAULT_LABEL
from runfold.rollout.stages.drift import TOOLS_LABEL
from runfold.runtime.runtime import Runtime
from runfold.schemas import Access, Reason, State, ToolStatus
from runfold.schemas.names import TWIN_LABEL
from runfold.schemas.vocabulary import BAD_STATES
from runfold.workflows.authority.pins import MOVED_LABEL, ROLE_LABEL, twin_id
from runfold.workflows.authority.store import READ_ONLY

WORKING: Final = (State.CREATED, State.IN_PROGRESS)
IN_FLIGHT: Final = (*WORKING, State.WAITING_FOR_APPROVAL, State.WAITING_FOR_TOOL)

_NO_MODELS_DOING: Final = {
    cause: why
    for why, causes in {
        "it was cancelled": "owner_cancelled reader_left reader_cancelled interrupted CancelledError Cancelled "
        "GeneratorExit BrokenPipeError ConnectionResetError ConnectionAbortedError ClientConnectionResetError "
        "ClientDisconnect ClientDisconnected WebSocketDisconnect ConnectionClosedOK ConnectionClosedError",
        "its process ended": "expired writer_died KeyboardInterrupt SystemExit Terminated LedgerClosedError",
        "nobody approved its write": "approval_denied approval_expired own_approval",
        "the application's tools changed": "new_tools",
        "its request was valid when the model made it": "valid_then",
        "it was stopped": "blocked BundleStoppedError LeaseLostError",
        "the ledger or a system of record did not answer": "unavailable DatabaseError LogError",
    }.items()
    for cause in causes.split()
}
"""By a state's reason, a tool's error code or an exception's type."""
_EARNABLE: Final = ("it was cancelled", "its process ended", "nobody approved its write")
_CANNOT_ASK: Final = ("UnsupportedError", "NotPortableError", "BundleError", "TargetError")
_OUTAGES: Final = (Reason.CONNECTION_FAILED, Reason.CONNECTION_LOST, Reason.STREAM_CUT, Reason.PROVIDER_ERROR)
_NEIGHBOURS: Final = 40
_PERIOD: Final = timedelta(hours=1)
_G_BEYOND_CHANCE: Final = 11.0
"""Two sides with one rate of failure differ by so much, one way, once in 2,000 times."""

_runs, _calls = tables.runs.c, tables.calls.c
_Call = tuple[datetime, str, int]
"""Its start, and its run with that run's revision."""


class Outcome(NamedTuple):
    kind: Literal["sound", "fault", "excused", "idle", "pending"]
    why: str = ""
    cause: str | None = None
    """Of a fault that the stable side may have too, or of an excuse that a slow or poor model earns more often."""
    at: datetime | None = None
    callers: tuple[str, ...] = ()
    """The run and those of its children that asked the candidate's model."""
    has_spoken: bool = False
    basis: str = ""
    """What the id of a judge's score holds if it is of all that the candidate has said."""
    excess: str = ""
    """The cause of a failure that is excused, and is one more than the stable side's rate explains, chance or not."""

    def after(self, since: datetime | None) -> "Outcome":
        return self._replace(kind="sound", why="", cause=None) if since and self.at and self.at < since else self


_SOUND, _PENDING = Outcome("sound"), Outcome("pending")
_BOTH_FAILED: Final = Outcome("excused", "the stable bundle failed too")


def outcomes_of(runtime: Runtime, runs: Sequence[RunSummary], model: str, since: dict[str, datetime]) -> list[Outcome]:
    """Returns each run's outcome, from its time in `since` on. It is read once for each revision, and its twin's."""
    with runtime.database.reading() as db:
        found = sa.select(_runs.run_id, _runs.revision).where(among(db, _runs.run_id, list(map(twin_of, runs))))
        twins = {row.run_id: row.revision for row in db.execute(found)}
    read = [_read(runtime, r.run_id, model, (r.started_at, r.revision, twins.get(twin_of(r)))) for r in runs]
    read = [[it.after(since.get(run.run_id)) for it in findings] for run, findings in zip(runs, read, strict=True)]
    changed = dict(_reweighed(runtime.queries, runs[0].workflow, read)) if runs else {}
    read = [[changed.get(each, each) for each in findings] for findings in read]
    worst = (min(findings, key=lambda each: (each.kind != "fault", each.kind != "excused")) for findings in read)
    return [it._replace(excess=max(each.excess for each in its)) for it, its in zip(worst, read, strict=True)]


def is_shadow(run: RunSummary) -> bool:
    return run.labels.get(ROLE_LABEL) == "shadow"


def twin_of(run: RunSummary) -> str:
    """Returns the id of the stable bundle's run of the same request, which only a shadow or a hand-over has."""
    return run.labels.get(TWIN_LABEL) or twin_id(run.run_id, "stable")


@functools.lru_cache(20_000)
def _read(runtime: Runtime, run_id: str, model: str, _revisions: object) -> list[Outcome]:
    """Returns how the run ended, and then what went wrong in each of the candidate's turns."""
    queries, asked = runtime.queries, sa.select(_calls.run_id, _calls.requested_model).distinct()
    family = sa.select(_runs.run_id).where((_runs.run_id == run_id) | (_runs.parent_run_id == run_id))
    with queries.database.reading() as db:
        callers = tuple(id for id, its in db.execute(asked.where(_calls.run_id.in_(family))) if is_among(its, model))
    if (run := queries.view(run_id)) is None:
        return [_PENDING]
    run = run.model_copy(update={"tools": [_recoded(queries, run, use) for use in run.tools]})
    own = as_the_candidate_left_it(runtime, run) if MOVED_LABEL in run.labels else run
    twin = None if run.labels.get(ROLE_LABEL) == "canary" else queries.view(twin_of(run))
    ending = _by_labels(run, own) or _by_ending(run, twin, model, callers)
    found = [Outcome("idle") if ending == _SOUND and not callers else ending]
    if twin.state not in WORKING if twin else not is_shadow(run):  # The stable bundle may yet fail alike.
        found += _turn_faults(own, model)
    earned = _EARNABLE if callers and not is_shadow(run) else ()  # A process that ends does not wait for its shadows.
    for place, each in enumerate(found):  # A turn that was cut short leaves a run that goes on sound.
        if why := _NO_MODELS_DOING.get(each.cause or ""):
            found[place] = Outcome("sound" if place else "excused", why, why if why in earned else None, each.at)
    theirs = {cause for cause, _ in _troubles_of(queries, twin.run_id, twin.revision)} if twin else ()
    if not any(call.first_output_at for call in own.calls):  # So other runs spent it.
        found = [Outcome("excused", "it reached a spend cap") if it.cause == Reason.SPEND_CAP else it for it in found]
    found, basis = [_BOTH_FAILED if it.kind == "fault" and it.cause in theirs else it for it in found], basis_of(own)
    hidden = any(entry.capture == "metadata" for entry in run.entries)
    spoke = any((c.text or (hidden and c.first_output_at)) and is_among(c.requested_model, model) for c in own.calls)
    return [each._replace(callers=callers, has_spoken=spoke, basis=basis) for each in found]


def _recoded(queries: Queries, run: RunView, use: ToolUseView) -> ToolUseView:
    """Recodes a refusal that the model did not earn: the tool, the policy or another run's write came in between."""
    if use.error is None or use.error.code not in ("conflict", "invalid_arguments", "unknown_tool", "denied"):
        return use
    tries = [each for each in run.tools if (each.request or each.digest) == (use.request or use.digest)]
    code = "valid_then" if use.error.code != "conflict" and any(it.approval_id for it in tries) else use.error.code
    sent = sa.select(attempts, operations.c.arguments).where(operations.c.id == attempts.c.operation_id)
    sent = sent.where(operations.c.id == use.operation_id, operations.c.attempt == attempts.c.number)
    with queries.database.reading() as db:
        other = db.execute(sent).first() if code == "conflict" else None
    requests = ((call, it) for call in run.calls for it in call.tool_requests if it.id == use.request)
    asker, asked = next(requests, (tries[0], use))
    if other and other.run_id != run.run_id and other.claimed_at > to_micros(asker.started_at):
        code = "valid_then"
    elif code == "conflict" and len(set(run.labels.get(TOOLS_LABEL, "").split("-"))) > 1:
        earlier = json.loads(other.arguments) if other and other.arguments and isinstance(asked.arguments, dict) else {}
        is_same = all(asked.arguments.get(name, it) == it for name, it in earlier.items())
        code = "new_tools" if is_same and (not other or other.amount in (0, use.asked_amount)) else code
    return use.model_copy(update={"error": use.error.model_copy(update={"code": code})})


def _by_labels(run: RunView, own: RunView) -> Outcome | None:
    if fault := run.labels.get(FAULT_LABEL):
        return Outcome("fault", fault)
    if (moved := run.labels.get(MOVED_LABEL)) in ("unsupported", "stopped"):
        return Outcome("excused", f"it moved to the stable bundle ({moved})")
    if moved and run.state not in WORKING:
        return _by_wanted_writes(run, run) if moved == "write" else _failed_over(run, run.calls[len(own.calls) :])
    return _PENDING if moved else None


def _by_ending(run: RunView, twin: RunView | None, model: str, callers: Collection[str]) -> Outcome:
    if run.state in IN_FLIGHT and run.reason != Reason.APPROVAL_EXPIRED:
        goes_on = not is_shadow(run) and run.state in WORKING and len(run.entries) > 1 and not run.bad_calls
        return _SOUND if goes_on and not any(each.error for each in run.entries) else _PENDING
    held = [use for use in run.tools if use.error and use.error.code == READ_ONLY.code]
    if (twin.state in WORKING) if twin else (is_shadow(run) or held):
        return _PENDING
    raised = {each.error.type for each in run.entries if each.standing and each.error}
    refused = run.reason == Reason.WRITE_DENIED or (run.reason, raised) == (Reason.ENTRY_RAISED, {"ToolRefusedError"})
    if run.state != State.COMPLETED and not (held and refused):
        return _failed(run, model, callers)
    if any(use.operation_id is None for use in held):  # Nothing of the candidate's was seen after that.
        return Outcome("fault", "a request of its own was held back, so it shows nothing")
    if twin is None or ATTACHED_LABEL in run.labels:  # An attached run's process compared the two, turn by turn.
        return _by_wanted_writes(run, twin) if twin else _SOUND
    ours, theirs = _writes(run), _writes(twin)
    fault = disagreement(ours, theirs) if ours or not held else None
    return Outcome("fault", fault) if fault and (theirs or twin.state != State.FAILED) else _SOUND  # It got no further.


def _is_bad(call: CallView) -> bool:
    """Leaves out a call that the application stopped reading. Its exception says why it did."""
    return call.state in BAD_STATES and call.reason not in (Reason.READER_LEFT, Reason.READER_CANCELLED)


def _is_empty(call: CallView) -> bool:
    """A view shows no image or sound, so those are told by their tokens."""
    is_blank = call.first_output_at is None or (bool(call.text or call.reasoning) and not call.text.strip())
    acts = call.tool_requests or call.approval_requests or call.hosted_tool_calls or call.refused
    tokens = (call.usage.output_tokens or 0) - (call.usage.reasoning_tokens or 0)
    has_media = tokens > 100 or any("output" in unit for unit in call.usage.units)
    return call.state == State.COMPLETED and is_blank and not (acts or has_media)


def _gave_up(run: RunView, calls: Sequence[CallView], last: CallView, ended: datetime) -> bool:
    """Returns whether a turn's loop ended at a limit, and not to wait, to answer by a tool or to ask its caller."""
    rounds = [each for each in calls if each.reason in (Reason.TOOL_REQUESTED, Reason.PAUSED)]
    if len(rounds) < 2 or rounds[-1] is not last:
        return False
    asked, earlier = ({it.name for call in some for it in call.tool_requests} for some in ([last], rounds[:-1]))
    statuses = {use.status for use in run.tools if last.started_at < use.started_at <= ended}
    is_guarded, waits = asked <= {use.tool for use in run.tools}, statuses - {ToolStatus.SUCCEEDED, ToolStatus.FAILED}
    return (is_guarded or last.standing) and not waits if asked <= earlier else is_guarded and not statuses


def _turn_faults(run: RunView, model: str | None) -> Iterator[Outcome]:
    """Yields a fault for each turn that got no answer or failed, whatever the run's state makes of it."""
    retried = {call.id for call, following in pairwise(run.calls) if following.attempt}
    troubled = sorted(use.started_at for use in run.tools if use.approval_id or use.status != ToolStatus.SUCCEEDED)
    in_order = sorted(run.calls, key=(start := operator.attrgetter("started_at")))
    for entry in run.entries:
        began, ended, cause = entry.opened_at, entry.closed_at or entry.opened_at, None
        calls = in_order[bisect.bisect_left(in_order, began, key=start) : bisect.bisect(in_order, ended, key=start)]
        last = next((each for each in reversed(calls) if model is None or is_among(each.requested_model, model)), None)
        if last and _is_empty(last):
            yield Outcome("fault", "a turn ended with an empty reply", "an empty reply", last.started_at)
        elif last and (_is_bad(last) if entry.error else last.state in BAD_STATES) and last.id not in retried:
            cause = _cause_of_call(last)
        elif entry.error and not any(map(_is_bad, calls)):
            is_a_tools = bisect.bisect_left(troubled, began) < bisect.bisect(troubled, ended)  # As when it must wait.
            was_cancelled = run.reason == Reason.OWNER_CANCELLED and entry is run.entries[-1]
            cause = None if is_a_tools or was_cancelled else entry.error.type
        elif last and not entry.error and _gave_up(run, calls, last, ended):
            yield Outcome("fault", "a turn reached its limit without an answer", "turn_limit", last.started_at)
        if last and cause:
            yield Outcome("fault", f"an earlier turn failed after {cause}", cause, last.started_at)


@functools.lru_cache(20_000)
def _troubles_of(queries: Queries, run_id: str, _revision: int) -> list[tuple[str, datetime | None]]:
    if (stable := queries.view(run_id)) is None:
        return []
    cause, is_bad = _cause_of(stable), stable.state in BAD_STATES or stable.reason == Reason.APPROVAL_EXPIRED
    times = [stable.updated_at, *(it.started_at for it in stable.calls + stable.tools if it.standing)]
    found = [*((cause, at) for at in times if is_bad), *((it.cause or "", it.at) for it in _turn_faults(stable, None))]
    return [(_NO_MODELS_DOING.get(cause, cause), at) for cause, at in found]


def _cause_of(run: RunView) -> str:
    """Returns what is behind a bad ending. An exception is often only how a call's or a tool's failure left the run."""
    if run.reason in (Reason.OWNER_CANCELLED, Reason.EXPIRED, Reason.REJECTED, Reason.EFFECT_DUPLICATED):
        return run.reason
    if calls := [call for call in run.calls if call.standing and _is_bad(call)]:
        return _cause_of_call(calls[-1])
    uses = [(use.error.code, use.approval_state) for use in run.tools if use.standing and use.error and use.error.code]
    # A use's code tells of a denial or an expiry only once the run is resumed.
    codes = [f"approval_{approval}" if approval in ("denied", "expired") else code for code, approval in uses]
    raised = [each.error.type for each in run.entries if each.standing and each.error and each.error.type]
    return min(codes or raised or [run.reason or run.state], key=_NO_MODELS_DOING.__contains__)


def _cause_of_call(call: CallView) -> str:
    """Names no provider, since a proxy or a network can fail two of them at once."""
    status = call.http_status or 0
    if call.reason in _OUTAGES or (call.reason == Reason.HTTP_ERROR and (status in (408, 429) or status >= 500)):
        return "an outage"
    return f"HTTP {status}" if call.reason == Reason.HTTP_ERROR else call.reason or call.state


def _failed(run: RunView, model: str, callers: Collection[str]) -> Outcome:
    cause, bad = _cause_of(run), [call for call in run.calls if call.standing and _is_bad(call)]
    entry = next((each for each in reversed(run.entries) if each.standing and each.error), None)
    began = max((each.opened_at for each in ([entry] if entry else run.entries)), default=run.started_at)
    at = max([it.started_at for it in bad] or [t.started_at for t in run.tools if t.standing and t.error] or [began])
    if cause.startswith(("an outage", "HTTP ")) and not any(is_among(call.requested_model, model) for call in bad):
        return Outcome("excused", "a call to another model failed", cause, at)
    was_asked = any(is_among(call.requested_model, model) for call in run.calls if call.started_at >= began)
    is_only_raised = entry and entry.error and entry.error.type == cause and set(callers) <= {run.run_id}
    if cause not in (*_CANNOT_ASK, *_NO_MODELS_DOING) and (not callers or (is_only_raised and not was_asked)):
        return Outcome("excused", "it failed before it called the model", cause if callers else None, at)
    behind = f" after {cause}" if run.reason == Reason.ENTRY_RAISED else ""
    return Outcome("fault", f"it reads {run.state} ({run.reason}){behind}", cause, at)


def _failed_over(run: RunView, since: Sequence[CallView]) -> Outcome:
    """Judges a run that moved to the stable bundle, because the candidate had failed in it."""
    if run.state == State.FAILED and run.bad_calls != 1 and not any(c.state == State.COMPLETED for c in since):
        return _BOTH_FAILED
    cause, at = next(((_cause_of_call(it), it.started_at) for it in run.calls if _is_bad(it)), (None, None))
    return Outcome("fault", "it failed, and the stable bundle took over", cause, at)


def _by_wanted_writes(run: RunSummary, stable: RunSummary) -> Outcome:
    """Judges a write that the stable bundle has not asked for. It may yet, or it may have failed before it could."""
    if (fault := unmatched_write(run.labels, stable.labels)) and stable.state != State.FAILED:
        return _PENDING if stable.state in IN_FLIGHT else Outcome("fault", fault)
    return _SOUND


def _writes(run: RunView) -> Writes:
    writes = (use for use in run.tools if use.access == Access.WRITE and use.operation_id)
    return {f"{use.operation_id}/{use.asked_amount}": use.tool for use in writes}


def _reweighed(queries: Queries, workflow: str | None, runs: list[list[Outcome]]) -> Iterator[tuple[Outcome, Outcome]]:
    """Excuses the faults that stable runs had too. Of a cause that the candidate has clearly more, it excuses none."""
    total = sum(run[0].kind != "idle" for run in runs)  # Those that wait count, as the stable side's do.
    calls = _stable_calls(queries, workflow, sorted({it.at for it in chain(*runs) if it.cause and it.at}), total)
    stable = [dict(_troubles_of(queries, *run)) for run in {call[1:] for call in calls}]
    for cause in {each.cause for run in runs for each in run if each.cause}:
        faults = {f: _stable_at(queries, calls, cause, f.at) for f in chain(*runs) if f.cause == cause and f.at}
        bad = sum(any(each in faults for each in run) for run in runs)
        alike = {run_id for around in faults.values() for run_id, has_it in around.items() if has_it}
        # Only stable runs within the faults' span, or up to the nearest like them: earlier ones have met no outage.
        first, last = (end(each.at for each in faults if each.at) for end in (min, max))
        _, edge = min(((max(first - at, at - last), at) for at, id, _ in calls if id in alike), default=(0, first))
        beside = {id for at, id, _ in calls if min(first, edge) <= at <= max(last, edge)} & {*chain(*faults.values())}
        is_more = is_clearly_more(bad, total, len(alike & beside), len(beside))
        explained = total * sum(cause in run for run in stable) / max(len(stable), 1) / bad
        for place, (each, around) in enumerate(faults.items()):
            excess = cause if place < round(len(faults) * (1 - explained)) else ""
            if each.kind != "fault":
                more = each._replace(kind="fault", why=f"{each.why}, far more often than on the stable side")
                yield each, more if is_more else each._replace(excess=excess)
            elif any(around.values()) and not is_more:
                yield each, each._replace(kind="excused", why=_BOTH_FAILED.why, excess=excess)


def _stable_calls(queries: Queries, workflow: str | None, times: list[datetime], least: int) -> list[_Call]:
    """Returns the stable runs' calls next to these times, in order. Each search ends at the neighbouring time."""
    stable = sa.select(_calls.started_at, _runs.run_id, _runs.revision)
    stable = stable.where(_calls.run_id == _runs.run_id, _calls.workflow == workflow)
    stable = stable.where(_runs.labels[ROLE_LABEL].as_string() == "stable", _runs.state != State.IN_PROGRESS)
    stable = stable.where(_calls.started_at.between(sa.bindparam("since"), sa.bindparam("until")))
    most = min(_NEIGHBOURS, 2 + 1000 // max(len(times), 1))  # Users may leave a third of all runs.
    rows: list[Any] = []
    after, before = (stable.order_by(order(_calls.started_at)).limit(most) for order in (sa.asc, sa.desc))
    with queries.database.reading() as db:
        for place, at in enumerate(times):
            search = before if place else before.limit(max(least, most))  # At a share of 100%, only these give a rate.
            rows += db.execute(search, {"since": times[place - 1] if place else to_datetime(0), "until": at})
            rows += db.execute(after, {"since": at, "until": min([at + _PERIOD, *times[place + 1 : place + 2]])})
    return sorted({(in_utc(at), run_id, revision) for at, run_id, revision in rows})


def _stable_at(queries: Queries, calls: list[_Call], cause: str, at: datetime) -> dict[str, bool]:
    """Returns, for each stable run that called a model about then, whether it had that trouble about then."""
    place = bisect.bisect(calls, at, key=operator.itemgetter(0))
    near = calls[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
    found = {id: _troubles_of(queries, id, revision) for began, id, revision in near if abs(began - at) <= _PERIOD}
    return {id: any(c == cause and t and abs(t - at) <= _PERIOD for c, t in its) for id, its in found.items()}


def is_clearly_more(bad: int, runs: int, stable_bad: int, stable_runs: int) -> bool:
    """Returns whether the candidate's share is above the stable side's by more than chance, by a G-test."""
    pooled = (bad + stable_bad) / (runs + stable_runs)
    counts = (bad, runs - bad, stable_bad, stable_runs - stable_bad)
    expected = (runs * pooled, runs * (1 - pooled), stable_runs * pooled, stable_runs * (1 - pooled))
    g = 2 * sum(n * math.log(n / e) for n, e in zip(counts, expected, strict=True) if n)
    return bad * stable_runs > stable_bad * runs and g > _G_BEYOND_CHANCE
