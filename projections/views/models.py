"""The models of what a reader sees of a run. docs/reference/states.md explains the states and reasons."""

import json
from datetime import datetime
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field


class View(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, use_attribute_docstrings=True)

    def model_dump_json(self, *, indent: int | None = None, ensure_ascii: bool = True, **options: Any) -> str:
        """Returns JSON, in ASCII by default: a model's text may hold half a surrogate pair, which UTF-8 cannot."""
        return json.dumps(self.model_dump(mode="json", **options), indent=indent, ensure_ascii=ensure_ascii)


class UsageView(View):
    """Null is not reported; 0 is a reported zero."""

    certainty: str = "unknown"
    """final, partial or unknown."""
    input_tokens: int | None = None
    """Input tokens, including cache reads and writes."""
    output_tokens: int | None = None
    """Output tokens, including reasoning."""
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    service_tier: str | None = None
    units: dict[str, int] = {}
    """Other billable counts, such as web_search_requests."""


class CostView(View):
    usd: float | None
    """The sum of what could be priced. Null if nothing could."""
    status: str
    """priced; partly, when the true cost is higher than `usd`; or unpriced."""
    note: str | None
    """What is unpriced, or why a call is no spend."""
    price_version: str | None


class ToolRequestView(View):
    id: str
    """Ours, and unique in the run."""
    call_id: str | None
    name: str | None
    arguments: Any
    """Null where content is not captured."""
    redacted: bool
    """The arguments may differ from the model's."""
    type: str | None
    server: str | None

    @property
    def is_late(self) -> bool:
        """Returns whether `run.tool_requests()` gave it as one that the conversation has gone on without."""
        return False


class HostedToolView(View):
    call_id: str
    name: str
    executor: str
    authority: str
    billable_unit: str
    status: str | None
    is_error: bool
    evidence: list[Any]
    """What the provider showed of the call, then of its results."""


class CitationView(View):
    type: Any = None
    url: Any = None
    title: Any = None
    quote: Any = None
    start: Any = None
    end: Any = None
    source_id: Any = None


class ErrorView(View):
    type: str | None
    code: str | None
    message: str | None
    """Of a tool, it may say more than the model was told."""
    traceback: str | None = None
    """Of an exception in an entry, a tool or a span, with its causes. Like the message, it is content."""


class CallView(View):
    id: str
    """The id of its first stream."""
    state: str
    reason: str | None
    provider_status: str | None
    refused: bool
    standing: bool
    """Whether it counts towards the run's state, or a later call or a verdict has replaced it."""
    provider: str | None
    api: str | None
    host: str | None
    requested_model: str | None
    model: str | None
    provider_object_id: str | None
    request_id: str | None
    trace_id: str | None
    http_status: int | None
    streamed: bool
    attempt: int
    """0, or which retry it is."""
    exchanges: int
    """1, and 1 more for each poll, resume or cancel."""
    started_at: datetime
    first_output_at: datetime | None
    ended_at: datetime | None
    text: str
    reasoning: str
    refusal: str
    structured_output: Any
    tool_requests: list[ToolRequestView]
    approval_requests: list[ToolRequestView]
    hosted_tool_calls: list[HostedToolView]
    citations: list[CitationView]
    usage: UsageView
    cost: CostView
    error: ErrorView | None
    span_id: str | None = None
    """The span that it began in."""
    custom_id: str | None = None
    """Of an item of a batch: the application's id for it."""


class DecisionView(View):
    at: datetime
    answer: str
    stage: str
    policy_version: str
    principal: str | None
    rules: list[str]
    reason: str | None


class ApprovalDecisionView(View):
    approval_id: str
    state: str
    """granted, expired or denied. Denied after granted is a revocation."""
    actor: str | None
    """Null for an expiry."""
    at: datetime
    reason: str | None


class ReceiptView(View):
    at: datetime
    number: int
    """Which attempt at the operation, across all runs."""
    receipt: str | None
    source: str | None
    external_id: str | None
    error: str | None
    actor: str | None
    reason: str | None
    """An operator's."""


class ToolUseView(View):
    id: str
    tool: str
    access: str
    version: str | None
    status: str
    standing: bool
    """Whether it counts towards the run's state."""
    operation_id: str | None
    digest: str | None
    request: str | None
    """The id of the model's request, if it answers one."""
    call_id: str | None
    amount: int
    """What this use paid: 0 unless it sent an effect itself."""
    asked_amount: int
    from_record: bool
    """It succeeded by an effect that it did not send."""
    compensates: str | None
    started_at: datetime
    ended_at: datetime | None
    arguments: Any
    result: Any
    external_id: str | None
    error: ErrorView | None
    approval_id: str | None
    approval_state: str | None
    decided_by: str | None
    approval_expires_at: datetime | None
    approval_decisions: list[ApprovalDecisionView]
    """Who decided what, when and why, in order."""
    settles_at: datetime | None
    """Until then the last attempt that it sent or met may still land. Null if the log does not say."""
    decisions: list[DecisionView]
    receipts: list[ReceiptView]
    span_id: str | None = None
    """The span that it began in."""


class SpanView(View):
    id: str
    name: str
    parent_id: str | None
    """The span that it began in."""
    status: str
    """running, succeeded, failed, cancelled, suspended (the run left it to wait) or abandoned (its writer ended)."""
    started_at: datetime
    ended_at: datetime | None
    input: Any
    """Null where content is not captured, as is the output."""
    output: Any
    error: ErrorView | None


class EntryView(View):
    id: str
    workflow: str | None
    service: str | None
    release: str | None
    capture: str | None
    principal: str | None
    session: str | None
    user: str | None
    taken_over: bool
    standing: bool
    """It raised, or left in order to wait, and nothing has made up for that."""
    opened_at: datetime
    closed_at: datetime | None
    error: ErrorView | None
    causes: list[str] = []
    """Of a handler's entry: why it was called, each as KIND:ID."""


class UnknownView(View):
    stream_id: str
    seq: int
    at: datetime
    api: str | None
    category: str
    type: str
    cause: str | None
    allowed_by: str | None
    released: bool


class OtherRequestView(View):
    at: datetime
    method: str
    host: str | None
    path: str | None
    http_status: int | None
    purpose: str = "other"
    """embed, unread (model traffic that runfold cannot read) or other. Only embeddings have the fields below."""
    state: str | None = None
    model: str | None = None
    usage: UsageView | None = None
    cost: CostView | None = None


class WebhookView(View):
    provider: str
    id: str
    """The provider's id of the delivery."""
    type: str
    known: bool
    """Otherwise it is in quarantine."""
    object_id: str | None
    scheme: str
    """v1 for a shared secret; v1a for a public key, which other customers share."""
    received_at: datetime


class ScoreView(View):
    id: str
    name: str
    type: str
    """number, boolean or category."""
    value: bool | float | str
    comment: str | None
    """Null if it has none, or the run keeps no content."""
    actor: str | None
    source: str
    """application, operator, or a judge's: function, model (a model's judgement; see `actor`) or scripted."""
    at: datetime


class VerdictView(View):
    value: str | None
    actor: str | None
    reason: str | None
    at: datetime
    holds: bool


class RunSummary(View):
    """A run in a list."""

    run_id: str
    state: str
    reason: str | None
    workflow: str | None
    tenant: str | None
    parent_run_id: str | None
    consequential: bool
    labels: dict[str, str]
    verdict: str | None
    revision: int
    started_at: datetime
    updated_at: datetime
    bad_calls: int
    """Calls that ended failed, cancelled or incomplete, even if replaced since."""
    quarantined: int
    """Unknown events that nobody has released."""
    in_doubt: int
    """Operations with an intent, and no receipt that says what came of it."""
    call_count: int
    input_tokens: int | None
    output_tokens: int | None
    service: str | None = None
    release: str | None = None
    ended_at: datetime | None = None
    verified_at: datetime | None = None
    """The time of its verdict, or else of the last confirmation of a completed run's writes."""
    cost_usd: float | None = None
    """The sum of what could be priced. Null if nothing could."""
    unpriced_calls: int = 0
    """Calls that `cost_usd` lacks, wholly or in part."""
    session: str | None = Field(default=None, validation_alias=AliasChoices("session", "session_id"))
    """That of its first entry that names one, as is `user`."""
    user: str | None = Field(default=None, validation_alias=AliasChoices("user", "user_id"))


class RunView(RunSummary):
    cost: CostView
    verdict_reason: str | None
    verdicts: list[VerdictView] = []
    """All that were given, the oldest first."""
    verdict_revision: str = ""
    """It changes with each verdict and each failure. Send it with a verdict as `revision`."""
    cancelled: bool
    """Whether its owner cancelled it, so that no tool runs in it. Worse news can keep that out of `state`."""
    child_run_ids: list[str]
    entries: list[EntryView]
    calls: list[CallView]
    tools: list[ToolUseView]
    spans: list[SpanView] = []
    """In the order they began."""
    operations_duplicated: dict[str, list[str]]
    """The ids of the effects of each write that had several, until an operator has dealt with them."""
    operations_in_doubt: list[str]
    unknown_events: list[UnknownView]
    other_requests: list[OtherRequestView]
    webhooks: list[WebhookView]
    scores: list[ScoreView]
    """The oldest first, without those that a later one of the same name, actor and source has replaced."""


class QuarantineView(View):
    id: str
    at: datetime
    run_id: str | None
    stream_id: str | None
    seq: int | None
    api: str | None
    category: str
    type: str
    cause: str
    allowed_by: str | None
    source: str
    partition: int
    offset: int
