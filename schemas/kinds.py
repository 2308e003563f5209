"""The kinds of event, and the one table that says what each needs and how it is treated.

docs/internals/adding-an-event-kind.md shows how to add one.
"""

from enum import Flag, StrEnum, auto
from typing import Final, NamedTuple

from runfold.schemas.events import Event, ModelEvent, RunEvent


class Kind(StrEnum):
    """What an event says. On the wire it is a plain string, so a later version can add more."""

    CALL_STARTED = "call_started"
    CALL_ANSWERED = "call_answered"
    TEXT_DELTA = "text_delta"
    TEXT_SNAPSHOT = "text_snapshot"
    REASONING = "reasoning"
    STRUCTURED_PAYLOAD = "structured_payload"
    TOOL_REQUEST = "tool_request"
    APPROVAL_REQUEST = "approval_request"
    HOSTED_TOOL = "hosted_tool"
    TOOL_RESULT = "tool_result"
    CITATION = "citation"
    REFUSAL = "refusal"
    USAGE = "usage"
    ERROR = "error"
    STATUS = "status"
    TERMINAL = "terminal"
    MARKER = "marker"
    UNKNOWN = "unknown"
    PART = "part"
    CALL_CLOSED = "call_closed"

    ENTRY_OPENED = "entry_opened"
    HEARTBEAT = "heartbeat"
    LABELLED = "labelled"
    CHILD_STARTED = "child_started"
    OTHER_REQUEST = "other_request"
    ENTRY_CLOSED = "entry_closed"
    VERDICT = "verdict"
    RUN_CANCELLED = "run_cancelled"
    RUN_EXPIRED = "run_expired"
    RELEASED = "released"
    HANDLER_RETRIED = "handler_retried"
    WEBHOOK_LINKED = "webhook_linked"
    SCORE = "score"

    TOOL_PROPOSED = "tool_proposed"
    POLICY_DECIDED = "policy_decided"
    APPROVAL_OPENED = "approval_opened"
    APPROVAL_DECIDED = "approval_decided"
    TOOL_INTENDED = "tool_intended"
    TOOL_RECEIPT = "tool_receipt"
    TOOL_CONFIRMED = "tool_confirmed"
    TOOL_CLOSED = "tool_closed"

    SPAN_OPENED = "span_opened"
    SPAN_OUTPUT = "span_output"
    SPAN_CLOSED = "span_closed"


class KindRole(Flag):
    """A property of a kind that some part of runfold acts on. A kind may have several, or none."""

    NONE = 0

    OUTPUT = auto()
    """It is the model's output, so the first one gives the call's time to first output."""
    CONTENT = auto()
    """It is only a reply's content. The fold keeps no fact of it, unless it is an item of an agent session."""
    DELTA = auto()
    """Its text continues that of the events of its kind before it, so they are redacted and shown as one text."""
    JSON = auto()
    """Its text is JSON, whose values are redacted one by one."""
    ERROR_TEXT = auto()
    """Its text is an error message of the provider or the transport, which may quote an API key."""
    TRACEBACK = auto()
    """Its `raw` is the traceback of an exception, which is kept with the run's content."""
    TEXT_OPTIONAL = auto()
    """It is kept with the run's content even when it has no text."""
    FILLER = auto()
    """It means nothing to a reader, so a replay shows it with the deltas around it."""

    TOOL_DATA = auto()
    """It holds a tool's arguments or results from a reply. Its exchange scrubs it together with its frames."""
    REQUEST = auto()
    """It asks the application to run or approve a tool. These are numbered together within their exchange."""
    HOSTED_EVIDENCE = auto()
    """It shows what a hosted tool did or returned, so the hosted policy inspects it."""

    ACT = auto()
    """It may stand in a stream of its own, which is then no progress of the run and voids no expiry."""
    DECISION = auto()
    """It is a decision about the run. If Kafka refuses one that begins its stream, it is sent without its text."""
    SETTLEMENT = auto()
    """It settles an approval or an attempt, perhaps from another stream than the tool use's."""
    ORDERING = auto()
    """The local log remembers it, so that a later entry or verdict can say that it came after it."""

    AWAITED = auto()
    """Its writer waits until the log has it, and gets an error if it is lost."""
    CRITICAL = auto()
    """Whatever its detail says, a run that lost it could wrongly read completed."""
    TOOL_GATE = auto()
    """The tool gate reads it straight from Kafka, without waiting for a worker to fold it."""


class KindSpec(NamedTuple):
    """One row of the table."""

    kind: Kind
    record: type[Event]
    """`ModelEvent` if it belongs to an HTTP exchange, and `RunEvent` if it is about the run itself."""
    required_detail: str | None
    """The field of `Detail` without which the event is quarantined as unknown."""
    roles: KindRole
    description: str
    """The reference manual shows it."""


# fmt: off
_ROWS: Final = (
    KindSpec(
        Kind.CALL_STARTED, ModelEvent, "request", KindRole.NONE,
        "An HTTP exchange begins. `detail.request`; `raw` is the request body without its secrets.",
    ),
    KindSpec(
        Kind.CALL_ANSWERED, ModelEvent, "reply", KindRole.NONE,
        "The reply's status line and headers arrived. `detail.reply`.",
    ),
    KindSpec(
        Kind.TEXT_DELTA, ModelEvent, None, KindRole.OUTPUT | KindRole.CONTENT | KindRole.DELTA,
        "`text` is the next piece of what the user reads.",
    ),
    KindSpec(
        Kind.TEXT_SNAPSHOT, ModelEvent, None, KindRole.OUTPUT | KindRole.CONTENT,
        "`text` replaces all text so far, or with `detail.item` is one message of an agent session.",
    ),
    KindSpec(
        Kind.REASONING, ModelEvent, None, KindRole.OUTPUT | KindRole.CONTENT | KindRole.DELTA,
        "`text` is the next piece of reasoning or of its summary.",
    ),
    KindSpec(
        Kind.STRUCTURED_PAYLOAD, ModelEvent, None, KindRole.CONTENT | KindRole.JSON,
        "`text` is the finished JSON output of a request that asked for one.",
    ),
    KindSpec(
        Kind.TOOL_REQUEST, ModelEvent, "tool", KindRole.OUTPUT | KindRole.JSON | KindRole.TOOL_DATA | KindRole.REQUEST,
        "A finished request to the application. `detail.tool`; `text` is its arguments as JSON.",
    ),
    KindSpec(
        Kind.APPROVAL_REQUEST, ModelEvent, "tool", KindRole.JSON | KindRole.TOOL_DATA | KindRole.REQUEST,
        "The provider asks whether it may call a third party. `detail.tool`; `text` is the arguments.",
    ),
    KindSpec(
        Kind.HOSTED_TOOL, ModelEvent, "hosted",
        KindRole.OUTPUT | KindRole.JSON | KindRole.TOOL_DATA | KindRole.HOSTED_EVIDENCE,
        "The provider ran a tool, or its status changed. `detail.hosted`; `text` is evidence as JSON.",
    ),
    KindSpec(
        Kind.TOOL_RESULT, ModelEvent, "tool", KindRole.JSON | KindRole.TOOL_DATA | KindRole.HOSTED_EVIDENCE,
        "What a hosted tool returned. `detail.tool` names the call; `text` is evidence as JSON.",
    ),
    KindSpec(
        Kind.CITATION, ModelEvent, None,
        KindRole.CONTENT | KindRole.JSON | KindRole.TEXT_OPTIONAL | KindRole.HOSTED_EVIDENCE,
        "`text` is a JSON object with `type`, `url`, `title`, `quote`, `start`, `end` and `source_id`.",
    ),
    KindSpec(
        Kind.REFUSAL, ModelEvent, None, KindRole.OUTPUT | KindRole.CONTENT | KindRole.DELTA | KindRole.CRITICAL,
        "`text` is the next piece of a refusal.",
    ),
    KindSpec(
        Kind.USAGE, ModelEvent, "usage", KindRole.NONE,
        "A snapshot of usage, never an increment. `detail.usage`.",
    ),
    KindSpec(
        Kind.ERROR, ModelEvent, "error", KindRole.ERROR_TEXT | KindRole.CRITICAL,
        "The provider reported an error. `detail.error`; `text` is its message.",
    ),
    KindSpec(
        Kind.STATUS, ModelEvent, "outcome", KindRole.NONE,
        "What is known of the call before its end. `detail.outcome`. After a terminal, it voids that.",
    ),
    KindSpec(
        Kind.TERMINAL, ModelEvent, "outcome", KindRole.NONE,
        "The provider ended the call. `detail.outcome`.",
    ),
    KindSpec(
        Kind.MARKER, ModelEvent, None, KindRole.CONTENT | KindRole.FILLER,
        "A known frame with no meaning of its own, such as a ping or a fragment of arguments.",
    ),
    KindSpec(
        Kind.UNKNOWN, ModelEvent, "unknown", KindRole.CRITICAL,
        "Something this version cannot interpret. `detail.unknown`; `text` says what is wrong.",
    ),
    KindSpec(
        Kind.PART, ModelEvent, None, KindRole.CONTENT | KindRole.TEXT_OPTIONAL | KindRole.FILLER | KindRole.TOOL_GATE,
        "A leading slice of the `text` or `raw` of the next event in the stream that is no part.",
    ),
    KindSpec(
        Kind.CALL_CLOSED, ModelEvent, "closing", KindRole.ERROR_TEXT,
        "The HTTP exchange is over. `detail.closing`; `text` is the transport's error, if any.",
    ),
    KindSpec(
        Kind.ENTRY_OPENED, RunEvent, "entry", KindRole.ORDERING | KindRole.AWAITED | KindRole.TOOL_GATE,
        "A program entered the run. `detail.entry` and `detail.labels`.",
    ),
    KindSpec(
        Kind.HEARTBEAT, RunEvent, None, KindRole.FILLER,
        "The entry's writer is still alive.",
    ),
    KindSpec(
        Kind.LABELLED, RunEvent, "labels", KindRole.NONE,
        "`detail.labels` are added to the run's.",
    ),
    KindSpec(
        Kind.CHILD_STARTED, RunEvent, "child_run_id", KindRole.NONE,
        "The run `detail.child_run_id` was entered inside this one.",
    ),
    KindSpec(
        Kind.OTHER_REQUEST, RunEvent, "request", KindRole.NONE,
        "A request that is no model call, without bodies. `detail.request` and `detail.reply`; for "
        "embeddings also `detail.outcome` and `detail.usage`.",
    ),
    KindSpec(
        Kind.ENTRY_CLOSED, RunEvent, "closing", KindRole.ORDERING | KindRole.TRACEBACK,
        "The program left the run. `detail.closing`; `text` is the exception's message, and `raw` its traceback.",
    ),
    KindSpec(
        Kind.VERDICT, RunEvent, "act", KindRole.ACT | KindRole.DECISION | KindRole.ORDERING | KindRole.AWAITED,
        "The domain's judgement of the run. `detail.act`; `text` is the reason given.",
    ),
    KindSpec(
        Kind.RUN_CANCELLED, RunEvent, "act",
        KindRole.ACT | KindRole.DECISION | KindRole.AWAITED | KindRole.CRITICAL | KindRole.TOOL_GATE,
        "The run's owner cancelled it. `detail.act`; `text` is the reason given.",
    ),
    KindSpec(
        Kind.RUN_EXPIRED, RunEvent, "expiry", KindRole.ACT,
        "The run fell silent before it ended. `detail.expiry`.",
    ),
    KindSpec(
        Kind.RELEASED, RunEvent, "act", KindRole.ACT | KindRole.DECISION | KindRole.AWAITED | KindRole.CRITICAL,
        "An operator released the unknown event that `detail.act` names; `text` is the reason given.",
    ),
    KindSpec(
        Kind.HANDLER_RETRIED, RunEvent, "act", KindRole.ACT | KindRole.AWAITED,
        "An operator had the run's handler try again. `detail.act`.",
    ),
    KindSpec(
        Kind.WEBHOOK_LINKED, RunEvent, "webhook", KindRole.NONE,
        "A delivery about one of the run's calls, in a stream of its own. `detail.webhook`.",
    ),
    KindSpec(
        Kind.SCORE, RunEvent, "score", KindRole.AWAITED,
        "A score, alone in a stream whose id begins with `score:`. `detail.score`, and `detail.act` for who gave it; "
        "`text` is the comment.",
    ),
    KindSpec(
        Kind.TOOL_PROPOSED, RunEvent, "use", KindRole.JSON | KindRole.TOOL_GATE,
        "The use of a tool begins, in a stream of its own. `detail.use`; `text` is its arguments.",
    ),
    KindSpec(
        Kind.POLICY_DECIDED, RunEvent, "decision", KindRole.TOOL_GATE,
        "A policy was asked. `detail.decision`; `text` is its reason.",
    ),
    KindSpec(
        Kind.APPROVAL_OPENED, RunEvent, "approval", KindRole.CRITICAL | KindRole.TOOL_GATE,
        "The use needs a person's approval. `detail.approval`.",
    ),
    KindSpec(
        Kind.APPROVAL_DECIDED, RunEvent, "approval",
        KindRole.ACT | KindRole.DECISION | KindRole.SETTLEMENT | KindRole.AWAITED | KindRole.CRITICAL
        | KindRole.TOOL_GATE,
        "An approval was granted, denied or has expired. `detail.approval`; `text` is the reason given.",
    ),
    KindSpec(
        Kind.TOOL_INTENDED, RunEvent, "attempt", KindRole.AWAITED | KindRole.TOOL_GATE,
        "A write is about to be sent, once this event is in the log of record. `detail.attempt`.",
    ),
    KindSpec(
        Kind.TOOL_RECEIPT, RunEvent, "attempt",
        KindRole.JSON | KindRole.ACT | KindRole.SETTLEMENT | KindRole.AWAITED | KindRole.TOOL_GATE,
        "What came of an attempt. `detail.attempt`; `text` is the result as JSON, or a message.",
    ),
    KindSpec(
        Kind.TOOL_CONFIRMED, RunEvent, "attempt", KindRole.ACT | KindRole.SETTLEMENT | KindRole.TOOL_GATE,
        "The system of record confirms the write. `detail.attempt`.",
    ),
    KindSpec(
        Kind.TOOL_CLOSED, RunEvent, "closing", KindRole.TOOL_GATE | KindRole.TRACEBACK,
        "The use is over. `detail.closing` has its status and error code; `text` is the message for the model, and "
        "`raw` the traceback of what the tool raised.",
    ),
    KindSpec(
        Kind.SPAN_OPENED, RunEvent, "span", KindRole.JSON | KindRole.CRITICAL,
        "A span begins, in a stream of its own. `detail.span`; `text` is its input as JSON.",
    ),
    KindSpec(
        Kind.SPAN_OUTPUT, RunEvent, None, KindRole.JSON,
        "`text` is the span's output as JSON.",
    ),
    KindSpec(
        Kind.SPAN_CLOSED, RunEvent, "closing", KindRole.TRACEBACK,
        "The span is over. `detail.closing`; `text` is the exception's message, and `raw` its traceback.",
    ),
)
# fmt: on

KINDS: Final[dict[str, KindSpec]] = {row.kind.value: row for row in _ROWS}
"""The table, by kind. Its keys are the very strings that decoded events hold, which makes a lookup quickest."""

MODEL_KINDS: Final[frozenset[str]] = frozenset(row.kind for row in _ROWS if row.record is ModelEvent)
RUN_KINDS: Final[frozenset[str]] = frozenset(row.kind for row in _ROWS if row.record is RunEvent)
CALL_KINDS: Final = MODEL_KINDS - {Kind.UNKNOWN}
"""The kinds that bear only on their own call. An unknown event also bears on the run."""


def kinds_with(roles: KindRole) -> frozenset[str]:
    """Returns the kinds that have any of these roles."""
    return frozenset(row.kind for row in _ROWS if row.roles & roles)
