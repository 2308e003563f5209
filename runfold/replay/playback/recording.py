"""What the log holds of a run and its children, as things that an application can ask for."""

import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final

from msgspec import structs

from runfold.log.parts import join_parts
from runfold.log.records import LogError
from runfold.producers.adapters import JsonError, Route, parse_json, route
from runfold.producers.adapters.wire import eventstream
from runfold.producers.adapters.wire.shapes import dig
from runfold.producers.tap.playback import PlaybackError
from runfold.projections.times import to_datetime
from runfold.projections.views.models import RunView
from runfold.runtime.runtime import Runtime, UnknownRunError
from runfold.schemas import Access, Closing, Detail, Draft, Ending, Event, Kind, Reply, Request, ToolStatus, Use
from runfold.schemas.batches import ITEM_RUN_PREFIX
from runfold.schemas.frames import frames_of
from runfold.schemas.names import TWIN_LABEL
from runfold.schemas.vocabulary import BATCH_APIS
from runfold.workflows.authority.pins import MOVED_LABEL, ROLE_LABEL, ROLLOUT, twin_id
from runfold.workflows.hosted.requests import TOOL as HOSTED_REQUEST

_CONTROLS_TIMEOUT_S: Final = 2.0
_REDIRECTS: Final = (301, 302, 303, 307, 308)
_NOT_CAPTURED: Final = "it was captured as metadata, so its content was never kept"
_LEFT_THE_LOG: Final = "part of it has left the log, or never reached it"

_SCHEMA_KEYS: Final = {"parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema"}


@dataclass(frozen=True)
class PlaybackRequest:
    """A request without its credentials."""

    method: str
    path: str
    fingerprint: str | None
    body: bytes

    @cached_property
    def route(self) -> Route:
        path, _, query = self.path.partition("?")
        return route(self.method, path, query)

    @cached_property
    def json(self) -> Any:
        return parsed(self.body)

    def __str__(self) -> str:
        return f"{self.method} {self.path.partition('?')[0]}"


def parsed(data: bytes) -> Any:
    with contextlib.suppress(JsonError):
        return parse_json(data)
    return None


@dataclass(eq=False, kw_only=True)
class RecordedItem:
    events: list[Event]
    """The events of its stream."""
    name: str = ""
    problem: str | None = None
    """Why it cannot be played."""
    is_redacted: bool = False
    is_expected: bool = True
    """False for what a tool's body or runfold itself asked for."""

    @property
    def run_id(self) -> str:
        return self.events[0].run_id

    @property
    def at(self) -> int:
        return self.events[0].at

    @property
    def last_at(self) -> int:
        return frames_of(self.events[-1])[-1].at

    @property
    def closing(self) -> Closing | None:
        """The item's last closing. An earlier one is void, since the application read on."""
        return self.events[-1].detail.closing if self.events[-1].detail else None


@dataclass(eq=False, kw_only=True)
class RecordedCall(RecordedItem):
    """One HTTP exchange."""

    asked: PlaybackRequest
    reply: Reply | None

    @property
    def frames(self) -> list[bytes]:
        return [frame.raw for event in self.events[1:] for frame in frames_of(event) if frame.raw]

    @property
    def is_whole(self) -> bool:
        """Whether the body ended in order. SDKs close a stream at its last event, without waiting for that."""
        how = self.closing.how if self.closing else None
        has_terminal = any(event.kind == Kind.TERMINAL for event in self.events)
        return how == Ending.EOF or (has_terminal and how not in (Ending.BROKEN, Ending.CANCELLED))

    @property
    def allowed(self) -> dict[str, str]:
        unknowns = [event.detail.unknown for event in self.events if event.detail and event.detail.unknown]
        return {each.type: each.allowed_by for each in unknowns if each.allowed_by}


@dataclass(eq=False, kw_only=True)
class RecordedToolUse(RecordedItem):
    use: Use

    @property
    def drafts(self) -> list[Draft]:
        drafts = list(map(draft_of, self.events))
        if self.closing is None:
            was_sent = self.use.access == Access.WRITE and any(each.kind == Kind.TOOL_INTENDED for each in drafts)
            closing = Closing(how=ToolStatus.IN_DOUBT if was_sent else ToolStatus.FAILED, error_type="interrupted")
            drafts.append(Draft(Kind.TOOL_CLOSED, "The recording ends inside this tool.", Detail(closing=closing)))
        return drafts


def draft_of(event: Event) -> Draft:
    return Draft(event.kind, event.text, event.detail and structs.replace(event.detail, parts=0, exact_text=None))


@dataclass
class Recording:
    run_id: str
    run_ids: list[str] = field(default_factory=list)
    """Its own id, that of a run that took its work over in a rollout, and their children's."""
    items: list[RecordedItem] = field(default_factory=list)
    """The calls and tool uses, in the order they began."""
    loose_receipts: list[Event] = field(default_factory=list)
    """Receipts and confirmations that belong to no use, such as an operator's."""
    losses: list[str] = field(default_factory=list)
    """What is gone so wholly that it cannot be listed among the items."""

    @property
    def notes(self) -> list[str]:
        notes = self.losses + [f"{item.name} cannot be played: {item.problem}." for item in self.items if item.problem]
        redacted = (item for item in self.items if item.is_redacted and not item.problem)
        return notes + [f"{item.name} is played as it was kept: part of it was redacted." for item in redacted]


def recording_of(runtime: Runtime, run_id: str) -> Recording:
    runtime.refresh()
    if runtime.queries.summary(run_id) is None:
        raise UnknownRunError(f"There is no run {run_id!r} in {runtime.database}.")
    run_ids, parents = [run_id], {}
    if (successor := runtime.queries.summary(twin_id(run_id, "stable"))) and successor.labels.get(TWIN_LABEL) == run_id:
        run_ids.append(successor.run_id)
    recording = Recording(run_id, run_ids)
    for each in run_ids:  # It grows.
        for child in _add_run(recording, runtime, each):
            if child not in run_ids:
                run_ids.append(child)
                parents[child] = each
    recording.items.sort(key=lambda item: item.at)
    _name(recording)
    _mark_nested_unexpected(recording.items, parents)
    if all(item.problem for item in recording.items):
        causes = recording.notes[:3] or ["It holds no model call over HTTP and no tool use."]
        raise PlaybackError(f"The run {run_id!r} cannot be played. {' '.join(causes)}")
    return recording


def _add_run(recording: Recording, runtime: Runtime, run_id: str) -> list[str]:
    """Returns the run's children."""
    summary = runtime.queries.summary(run_id)  # First, so that events which are folded meanwhile do not seem lost.
    if run_id.startswith(ITEM_RUN_PREFIX) and run_id != recording.run_id:  # No application sent these as requests.
        return []
    stored = runtime.events(run_id)
    seqs: dict[str, set[int]] = {}
    for event in stored:
        seqs.setdefault(event.stream_id, set()).add(event.seq)
    if summary is None:
        recording.losses.append(f"The child run {run_id!r} is not in this ledger.")
    elif (gone := summary.revision - sum(map(len, seqs.values()))) > 0:
        recording.losses.append(
            f"The log no longer holds {gone} of the {summary.revision} events of {run_id!r}, nor does the archive."
        )
    events = join_parts(stored)
    streams: dict[str, list[Event]] = {}
    for event in events:
        streams.setdefault(event.stream_id, []).append(event)
    entries = {event.stream_id: event.detail.entry for event in events if event.detail and event.detail.entry}
    for stream_id, stream in streams.items():
        if stream[0].kind in (Kind.TOOL_RECEIPT, Kind.TOOL_CONFIRMED) and stream[0].seq == 0:
            recording.loose_receipts += stream
        elif item := _item(stream):
            if isinstance(item, RecordedCall):
                item.asked = _first_asked(stream, streams)
            entry = entries.get(stream_id.partition(".")[0])
            if entry and entry.capture != "full":
                item.problem = _NOT_CAPTURED
            elif len(seqs[stream_id]) <= max(seqs[stream_id]):
                item.problem = _LEFT_THE_LOG
            recording.items.append(item)
    return [event.detail.child_run_id for event in events if event.detail and event.detail.child_run_id]


def _first_asked(stream: list[Event], streams: dict[str, list[Event]]) -> PlaybackRequest:
    """Returns the request before any redirect.

    A redirect is not played, so its last reply answers the request that the application made.
    """
    first = stream[0]
    for _ in streams:
        request = (first.detail and first.detail.request) or Request()
        if request.redirected_from not in streams:
            break
        first = streams[request.redirected_from or ""][0]
    return PlaybackRequest(request.method, request.path or "", request.fingerprint, first.raw or b"")


def _item(stream: list[Event]) -> RecordedItem | None:
    """Returns the stream's item.

    That is None for what a ledger does again by itself, such as refusing invalid arguments or ingesting a file.
    """
    detail = stream[0].detail or Detail()
    if (use := detail.use) and use.digest and use.tool != HOSTED_REQUEST:
        is_redacted = any(event.detail and event.detail.redacted for event in stream[1:])
        problem = _NOT_CAPTURED if stream[0].text is None and not detail.redacted else None
        return RecordedToolUse(events=stream, use=use, is_redacted=is_redacted, problem=problem)
    if detail.request and detail.request.path and not (len(stream) > 1 and stream[0].kind == Kind.OTHER_REQUEST):
        call = _call(stream, detail.request)
        return None if call.reply and call.reply.status in _REDIRECTS else call
    return None


def _call(stream: list[Event], request: Request) -> RecordedCall:
    asked = PlaybackRequest(request.method, request.path or "", request.fingerprint, stream[0].raw or b"")
    reply = next((event.detail.reply for event in stream if event.detail and event.detail.reply), None)
    call = RecordedCall(events=stream, asked=asked, reply=reply, is_expected=not request.errand)
    changed = [each for each in stream[1:] if each.detail and each.detail.redacted and each.kind != Kind.CALL_CLOSED]
    is_binary = reply is not None and reply.headers.get("content-type") == eventstream.CONTENT_TYPE
    call.is_redacted = bool(changed)
    if stream[0].kind == Kind.OTHER_REQUEST:
        call.problem = "only model calls are recorded with their bodies"
    elif request.api in BATCH_APIS or stream[0].run_id.startswith(ITEM_RUN_PREFIX):
        call.problem = "a batch's requests and files are not kept, only the replies to its items"
    # An event without text can have been changed only by the loss of its frame.
    elif any(each.raw is None and (is_binary or each.text is None or not call.frames) for each in changed):
        call.problem = "its frames held text that was redacted, so they were not kept"
    elif request.errand and reply and not call.frames:  # It has no entry to say how it was captured.
        call.problem = _NOT_CAPTURED
    return call


def _name(recording: Recording) -> None:
    calls = uses = 0
    for item in recording.items:
        child = "" if item.run_id == recording.run_id else f", in {item.run_id}"
        if isinstance(item, RecordedCall):
            calls += 1
            item.name = f"request {calls} ({item.asked}{child})"
        elif isinstance(item, RecordedToolUse):
            uses += 1
            item.name = f"tool use {uses} ({item.use.tool}{child})"


def _mark_nested_unexpected(items: list[RecordedItem], parents: dict[str, str]) -> None:
    """Marks what a tool's body asked for as unexpected.

    No tool's body runs, so nobody asks for what it did. The log shows that only by the times.
    """
    running: list[RecordedItem] = []
    for item in items:
        running = [each for each in running if each.last_at > item.at]
        lineage = [item.run_id]
        while lineage[-1] in parents:
            lineage.append(parents[lineage[-1]])
        is_requested = isinstance(item, RecordedToolUse) and item.use.request is not None
        around = [each for each in running if each.run_id in lineage and each.last_at > item.last_at]
        if around and not is_requested:
            item.is_expected = False
        if isinstance(item, RecordedToolUse):
            running.append(item)


def offered_in(recording: Recording) -> dict[str, dict[str, Any]]:
    """Returns each function as the recorded requests first offered it, so that a playback needs no MCP server."""
    offered: dict[str, dict[str, Any]] = {}
    bodies = (item.asked.json for item in recording.items if isinstance(item, RecordedCall))
    waiting = [body.get("tools") or body.get("toolConfig") for body in bodies if isinstance(body, dict)]
    while waiting:
        each = waiting.pop(0)
        if isinstance(each, dict) and isinstance(each.get("name"), str):
            for key in each.keys() & _SCHEMA_KEYS:
                schema = dig(each[key], "json") if key == "inputSchema" else each[key]
                offered.setdefault(each["name"], {"description": each.get("description", ""), "schema": schema})
        elif isinstance(each, dict | list):
            waiting[:0] = each.values() if isinstance(each, dict) else each
    return offered


def served_in(runtime: Runtime, recording: Recording) -> list[dict[str, Any]]:
    """Returns the runs that a rollout began, in that order, with the bundles that the control log has.

    A `Rollout` needs them to serve a recorded run again, since a playback's ledger has no control log.
    """
    runs = [run for run in map(runtime.queries.summary, recording.run_ids) if run and ROLE_LABEL in run.labels]
    bundles = _bundles(runtime) if runs else {}
    return [
        run.model_dump(include={"run_id", "workflow", "labels"})
        | {"bundles": bundles.get(run.workflow, {}), "moved_after": _moved_after(runtime, run.run_id, run.labels)}
        for run in sorted(runs, key=lambda run: run.started_at)
    ]


def before_move(runtime: Runtime, run: RunView) -> RunView:
    """Returns a run that has moved to the stable bundle, with only the calls, uses and entries from before that."""
    facts = [fact for kind in (Kind.ENTRY_OPENED, Kind.LABELLED) for _, fact in runtime.reader(run.run_id).facts(kind)]
    at = to_datetime(min(fact.at for fact in facts if MOVED_LABEL in (fact.detail.labels or {})))
    calls, tools = [it for it in run.calls if it.started_at < at], [it for it in run.tools if it.started_at < at]
    entries = [it for it in run.entries if it.closed_at and it.closed_at < at]
    return run.model_copy(update={"calls": calls, "tools": tools, "entries": entries})


def _moved_after(runtime: Runtime, run_id: str, labels: dict[str, str]) -> int | None:
    early = before_move(runtime, runtime.view(run_id)) if MOVED_LABEL in labels else None
    return len(early.calls) + len(early.tools) if early else None


def _bundles(runtime: Runtime) -> dict[str | None, dict[str, object]]:
    with contextlib.suppress(LogError):
        runtime.controls.sync(timeout=min(runtime.settings.log_timeout, _CONTROLS_TIMEOUT_S), retries=False)
    bundles: dict[str | None, dict[str, object]] = {}
    for control in runtime.controls.in_order(ROLLOUT):
        with contextlib.suppress(ValueError, LookupError, TypeError):  # Most events hold no bundle.
            event = json.loads(control.value or "")
            bundles.setdefault(event["workflow"], {})[event["version"]] = event["bundle"]
    return bundles
