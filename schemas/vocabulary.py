"""The states, reasons and other words that events use, apart from their kinds (`kinds.py`).

On the wire each is a plain string, so a later version can add more.
"""

from enum import StrEnum
from typing import Final


class State(StrEnum):
    """The state of a call or a run, worst first."""

    FAILED = "failed"
    CANCELLED = "cancelled"
    INCOMPLETE = "incomplete"
    WAITING_FOR_APPROVAL = "waiting_for_approval"
    WAITING_FOR_TOOL = "waiting_for_tool"
    IN_PROGRESS = "in_progress"
    CREATED = "created"
    COMPLETED = "completed"


SEVERITY: Final[dict[str, int]] = {state: len(State) - place for place, state in enumerate(State)}
"""Higher is worse."""

BAD_STATES: Final[frozenset[str]] = frozenset({State.FAILED, State.CANCELLED, State.INCOMPLETE})

VERDICTS: Final = ("accepted", "rejected")


class Reason(StrEnum):
    """Why a call or a run is in its state. The provider's own word is kept beside it, as `provider_status`."""

    HTTP_ERROR = "http_error"
    SPEND_CAP = "spend_cap"
    PROVIDER_ERROR = "provider_error"
    CONNECTION_FAILED = "connection_failed"
    PROVIDER_CANCELLED = "provider_cancelled"
    TOKEN_LIMIT = "token_limit"
    PROVIDER_LIMIT = "provider_limit"
    REFUSAL = "refusal"
    CONTENT_FILTER = "content_filter"
    INVALID_ARGUMENTS = "invalid_arguments"
    INVALID_OUTPUT = "invalid_output"
    PROVIDER_STOPPED = "provider_stopped"
    UNKNOWN_STOP = "unknown_stop"
    GAP = "gap"
    STREAM_CUT = "stream_cut"
    CONNECTION_LOST = "connection_lost"
    READER_LEFT = "reader_left"
    READER_CANCELLED = "reader_cancelled"
    PAUSED = "paused"
    BACKGROUND = "background"
    TOOL_REQUESTED = "tool_requested"
    APPROVAL_REQUESTED = "approval_requested"

    UNKNOWN_EVENT = "unknown_event"
    OWNER_CANCELLED = "owner_cancelled"
    ENTRY_RAISED = "entry_raised"
    REJECTED = "rejected"
    ORDER_UNPROVEN = "order_unproven"
    EXPIRED = "expired"
    ENTRY_OPEN = "entry_open"
    CALL_OPEN = "call_open"
    EVENTS_MISSING = "events_missing"
    NO_EVIDENCE = "no_evidence"
    UNREAD_TRAFFIC = "unread_traffic"
    HOSTED_POLICY = "hosted_policy"
    WRITER_DIED = "writer_died"
    APPROVAL_OPEN = "approval_open"
    APPROVAL_GRANTED = "approval_granted"
    APPROVAL_EXPIRED = "approval_expired"
    EFFECT_IN_DOUBT = "effect_in_doubt"
    EFFECT_UNCONFIRMED = "effect_unconfirmed"
    EFFECT_DUPLICATED = "effect_duplicated"
    TOOL_RUNNING = "tool_running"
    NOT_RESUMED = "not_resumed"
    WRITE_DENIED = "write_denied"
    WRITE_FAILED = "write_failed"
    SPAN_OPEN = "span_open"
    SPAN_FAILED = "span_failed"

    ITEMS_FAILED = "items_failed"
    ITEMS_MISSING = "items_missing"


REASONS: Final[dict[str, str]] = {
    Reason.HTTP_ERROR: "The provider answered with an error status.",
    Reason.SPEND_CAP: "A request was not sent, because its run or its tenant had reached a spend cap.",
    Reason.PROVIDER_ERROR: "The provider reported a failure inside a reply with a good status.",
    Reason.CONNECTION_FAILED: "No reply arrived. The provider may still have run the request.",
    Reason.PROVIDER_CANCELLED: "The provider reports the call as cancelled.",
    Reason.TOKEN_LIMIT: "The output limit or the context window cut the reply short.",
    Reason.PROVIDER_LIMIT: "Another limit of the provider cut the reply short: time, budget or number of steps.",
    Reason.REFUSAL: "The model refused.",
    Reason.CONTENT_FILTER: "A safety system blocked the prompt or the reply.",
    Reason.INVALID_ARGUMENTS: "A tool call's arguments were cut short, do not parse or conflict, so nothing may run.",
    Reason.INVALID_OUTPUT: "The output does not have the form that was asked for, or could not be checked.",
    Reason.PROVIDER_STOPPED: "The provider stopped early for another documented reason.",
    Reason.UNKNOWN_STOP: "The provider stopped for a reason that this version does not know, or named none.",
    Reason.GAP: "Part of the reply is missing or unreadable, or a second reply follows it in the same body.",
    Reason.STREAM_CUT: "The reply ended without the provider's terminal event.",
    Reason.CONNECTION_LOST: "The connection broke or timed out before the terminal event.",
    Reason.READER_LEFT: "The application stopped reading before the terminal event.",
    Reason.READER_CANCELLED: "The task that was reading was cancelled or interrupted.",
    Reason.PAUSED: "The provider paused the turn, and goes on when the application sends it back.",
    Reason.BACKGROUND: "The job is queued or running at the provider.",
    Reason.TOOL_REQUESTED: "The model asked for a tool.",
    Reason.APPROVAL_REQUESTED: "The provider asked for an approval.",
    Reason.UNKNOWN_EVENT: "A consequential run met an event that this version does not know.",
    Reason.OWNER_CANCELLED: "The run's owner cancelled it.",
    Reason.ENTRY_RAISED: "An exception left the run, and no entry has taken its place.",
    Reason.REJECTED: "The run's verdict is `rejected`.",
    Reason.ORDER_UNPROVEN: "A failure stands, as the clocks and the log disagree on whether its remedy came after it.",
    Reason.EXPIRED: "The run fell silent before it ended, usually because its writer died.",
    Reason.ENTRY_OPEN: "A program is still inside the run.",
    Reason.CALL_OPEN: "An HTTP exchange is still open.",
    Reason.EVENTS_MISSING: "Events that the run is known to have have not arrived.",
    Reason.NO_EVIDENCE: "The run holds no call, no embeddings, no write, no verdict and no span of finished work.",
    Reason.UNREAD_TRAFFIC: "The run had model traffic that runfold cannot read, and no verdict accepts that.",
    Reason.HOSTED_POLICY: "What a hosted tool did or returned broke the run's policy, so the reply was withheld.",
    Reason.WRITER_DIED: "The call was still open when another entry took the run over.",
    Reason.APPROVAL_OPEN: "A tool waits for a person to grant or deny it.",
    Reason.APPROVAL_GRANTED: "A tool was approved, and the run has not been resumed.",
    Reason.APPROVAL_EXPIRED: "Nobody decided on an approval in time, or its grant expired before the run was resumed.",
    Reason.EFFECT_IN_DOUBT: "A write may or may not have happened. Its reconcile, or an operator, must say which.",
    Reason.EFFECT_UNCONFIRMED: "A write was sent, and the system of record has not confirmed it.",
    Reason.EFFECT_DUPLICATED: "A write had more than one effect, and no operator has dealt with that.",
    Reason.TOOL_RUNNING: "A tool is running.",
    Reason.NOT_RESUMED: "The program left the run to wait for a tool, and has not come back to do the rest.",
    Reason.WRITE_DENIED: "A write, or a tool that is unknown, was refused, and no verdict accepts that.",
    Reason.WRITE_FAILED: "A write did not happen, and no verdict accepts that.",
    Reason.ITEMS_FAILED: "Some items of a batch did not complete, and no later batch has made up for them.",
    Reason.ITEMS_MISSING: "A batch's results do not hold each of its items exactly once.",
    Reason.SPAN_OPEN: "A span is still open, though the program has left the run.",
    Reason.SPAN_FAILED: "The run holds only spans, and one did not return. No later span of its name has.",
}


class Api(StrEnum):
    """A wire protocol, whoever serves it."""

    OPENAI_RESPONSES = "openai.responses"
    OPENAI_CHAT = "openai.chat"
    ANTHROPIC_MESSAGES = "anthropic.messages"
    GEMINI_INTERACTIONS = "gemini.interactions"
    GEMINI_GENERATE_CONTENT = "gemini.generate_content"
    BEDROCK_CONVERSE = "bedrock.converse"


class AgentApi(StrEnum):
    """The protocol of a provider's agent sessions. Gemini's agents speak `gemini.interactions`."""

    OPENAI_SESSIONS = "openai.sessions"
    ANTHROPIC_SESSIONS = "anthropic.sessions"


class BatchApi(StrEnum):
    """The protocol of a provider's batches. Their items speak an `Api`."""

    OPENAI = "openai.batches"
    ANTHROPIC = "anthropic.batches"
    GEMINI = "gemini.batches"


BATCH_APIS: Final[frozenset[str | None]] = frozenset(BatchApi)


class BatchEnding(StrEnum):
    """How a provider ended a batch. One that finished may still have failed items."""

    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class Role(StrEnum):
    """What an item of an agent session is."""

    SESSION = "session"
    TURN = "turn"
    SUBTURN = "subturn"
    BEGINNING = "beginning"
    SENT = "sent"
    USER_MESSAGE = "user_message"
    INTERRUPT = "interrupt"
    TEXT = "text"
    PARTIAL_TEXT = "partial_text"
    REASONING = "reasoning"
    TOOL_REQUEST = "tool_request"
    TOOL_ANSWER = "tool_answer"
    APPROVAL_REQUEST = "approval_request"
    APPROVAL_ANSWER = "approval_answer"
    AWAITED = "awaited"
    HOSTED = "hosted"
    RESULT = "result"
    USAGE = "usage"
    TOTAL_USAGE = "total_usage"
    ERROR = "error"
    PAGE = "page"
    BACKWARD_PAGE = "backward_page"
    FILTERED_PAGE = "filtered_page"


class Purpose(StrEnum):
    """What an HTTP exchange is for. Only `create` opens a call; a poll, resume or cancel joins one."""

    CREATE = "create"
    POLL = "poll"
    RESUME = "resume"
    CANCEL = "cancel"
    EMBED = "embed"
    UNREAD = "unread"
    OTHER = "other"


SOCKET_METHOD: Final = "WEBSOCKET"
"""The method of a request that stands for traffic on a WebSocket."""
RECORDED_HEADER: Final = "runfold-recorded"
"""A stored reply has it if the run also holds a gateway's record of the request, which carries the usage and cost."""


class Ending(StrEnum):
    """How an exchange, an entry or a span was closed."""

    EOF = "eof"
    CLOSED = "closed"
    ABANDONED = "abandoned"
    CANCELLED = "cancelled"
    BROKEN = "broken"
    STOPPED = "stopped"
    WITHHELD = "withheld"
    RETURNED = "returned"
    SUSPENDED = "suspended"
    RAISED = "raised"
    DEFERRED = "deferred"
    """A span's function returned work whose end the span cannot see."""


class Access(StrEnum):
    """What a use of a tool can do. Only a read cannot keep a run from completing."""

    READ = "read"
    WRITE = "write"
    UNKNOWN = "unknown"
    HOSTED = "hosted"


class ToolStatus(StrEnum):
    """Where the use of a tool stands. A `tool_closed` event gives one of the first six."""

    SUCCEEDED = "succeeded"
    REFUSED = "refused"
    FAILED = "failed"
    WAITING_FOR_APPROVAL = "waiting_for_approval"
    IN_DOUBT = "in_doubt"
    UNCONFIRMED = "unconfirmed"
    APPROVED = "approved"
    APPROVAL_EXPIRED = "approval_expired"
    RUNNING = "running"


SUSPENDING: Final = (ToolStatus.WAITING_FOR_APPROVAL, ToolStatus.IN_DOUBT, ToolStatus.UNCONFIRMED)
"""The statuses at which a conversation stops and waits."""
NOT_RUN: Final = (ToolStatus.WAITING_FOR_APPROVAL, ToolStatus.APPROVED, ToolStatus.APPROVAL_EXPIRED)
"""The statuses of a write that needed an approval, and has not been sent."""


class SpanStatus(StrEnum):
    """Where a span stands."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SUSPENDED = "suspended"
    ABANDONED = "abandoned"
    DEFERRED = "deferred"
    """A span's function returned work whose end the span cannot see."""


class Receipt(StrEnum):
    """What came of an attempt."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    ABSENT = "absent"
    NOT_SENT = "not_sent"
    IN_DOUBT = "in_doubt"


NO_EFFECT: Final[frozenset[str]] = frozenset({Receipt.FAILED, Receipt.ABSENT, Receipt.NOT_SENT})
"""Receipts which prove that an attempt changed nothing."""

SCRIPTED_HEADER: Final = "x-runfold-scripted"
"""On every reply of the scripted provider. The log keeps it."""
