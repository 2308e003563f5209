"""What an event's `detail` can hold. Nothing here is content, so all of it is kept at every capture level.

The `.avsc` files repeat these docstrings and descriptions, so to reword one is to change a schema's text.
"""

from typing import Annotated as A

from msgspec import Meta, Struct


def doc(text: str) -> Meta:
    """Describes a field. The `.avsc` file repeats the description."""
    return Meta(description=text)


class Payload(Struct, kw_only=True, omit_defaults=True):
    """The base of every record."""


class Terms(Payload, kw_only=True):
    """What holds for every later entry of a run, and for all that is written about it."""

    metadata_only: A[bool, doc("No content is stored.")] = False
    redacted: A[bool, doc("A writer without a redaction hook stores no content.")] = False
    hosted: A[dict[str, str], doc("By version, the rules of each hosted policy as JSON. Empty if not known.")] = {}
    spend_cap: A[float | None, doc("The dollars after which it, with its children, makes no further call.")] = None


class Entry(Payload, kw_only=True):
    """One program's stay in a run."""

    workflow: str
    tenant: str | None = None
    consequential: bool = False
    parent_run_id: str | None = None
    capture: A[str, doc("full or metadata.")] = "full"
    expire_after_ms: A[int, doc("How long a silence means that the writer died.")] = 300_000
    service: str | None = None
    release: str | None = None
    principal: A[str | None, doc("On whose authority its tools run.")] = None
    takes_over: A[bool, doc("Earlier entries that have been silent since this one began are dead.")] = False
    credential: A[str | None, doc("For its calls that name none: see `Request.credential`.")] = None
    job_timeout_ms: A[int, doc("How long its background jobs are followed, from their start.")] = 86_400_000
    may_cancel: A[list[str], doc("If any are named, only these actors may cancel the run's jobs.")] = []
    starts_over: A[bool, doc("It does the run's work again, so its calls replace those that ended before it.")] = False
    output_tools: A[list[str], doc("Tools that nobody runs: a request for one is the model's answer.")] = []
    imported: A[bool, doc("A copy from another ledger, by `runfold import`. Nothing may act on it.")] = False
    proxied: A[bool, doc("The gateway opened it for one request.")] = False
    terms: A[Terms | None, doc("Its own and those it inherited. `capture` is what this entry could keep.")] = None
    session: A[str | None, doc("The application's id of the conversation that the run is part of.")] = None
    user: A[str | None, doc("The application's id of the end user.")] = None
    causes: A[list[str], doc("Of a handler's entry: why it was called, each as KIND:ID.")] = []
    read_only: A[bool, doc("It may cause no effect, so no handler continues its work.")] = False
    approval_timeout_ms: A[int | None, doc("How long an approval that it opens waits for a decision.")] = None


class Request(Payload, kw_only=True):
    """The input packet of one HTTP exchange."""

    api: A[str | None, doc("The wire protocol, such as openai.responses; null if it is no model call.")] = None
    purpose: A[str, doc("create, poll, resume, cancel, embed or other.")] = "create"
    method: str = "POST"
    host: str | None = None
    path: A[str | None, doc("With its query, less any credential.")] = None
    headers: A[dict[str, str], doc("Only those on the allow-list.")] = {}
    model: A[str | None, doc("As requested.")] = None
    streamed: bool = False
    fingerprint: A[str | None, doc("SHA-256 of the API, purpose, model, target and cleaned body.")] = None
    attempt: A[int, doc("0, or which retry of the same request this is.")] = 0
    adapter_revision: str | None = None
    trace_id: A[str | None, doc("W3C trace id of the caller.")] = None
    span_id: str | None = None
    service: str | None = None
    release: str | None = None
    state_owner: A[str, doc("Who holds the conversation: application or provider.")] = "application"
    stored: A[bool | None, doc("Whether the provider keeps the reply.")] = None
    continues: A[str | None, doc("The provider's id of the reply, conversation or thread continued.")] = None
    background: bool = False
    target_id: A[str | None, doc("The provider object that a poll, resume or cancel is about.")] = None
    cursor: A[str | None, doc("Where a resumed stream starts.")] = None
    credential: A[str | None, doc("The name of the upstream whose key can fetch or cancel it. Never a key.")] = None
    job_timeout_ms: A[int | None, doc("Of a background job: when, after its start, it expires.")] = None
    wants_json: A[bool, doc("Of a background job: its text must be one JSON text.")] = False
    redacting: A[bool, doc("Its writer has a redaction hook.")] = False
    errand: A[bool, doc("runfold sent it, to follow or cancel a job. It belongs to no entry.")] = False
    actor: A[str | None, doc("Of an errand: who asked for it.")] = None
    imported: A[bool, doc("A copy from another ledger. What it made at the provider is not this ledger's.")] = False
    replaces: A[str | None, doc("The id of a call that ended badly, whose work it does on another target.")] = None
    input_digest: A[str | None, doc("Of its instructions and turns, the same for every API and model.")] = None
    earlier_inputs: A[list[str], doc("The input digests of up to 8 earlier points in its conversation.")] = []
    prefilled: A[bool, doc("Its input ends with the start of the reply, from which the model goes on.")] = False
    output_digest: A[str | None, doc("Of the names of the fields that its output schema asks for.")] = None
    conversation: A[str | None, doc("The provider's id of a conversation that it adds to.")] = None
    redirected_from: A[str | None, doc("The exchange whose redirect it follows. The two are one call.")] = None
    hosted_policy: A[str | None, doc("The version of the hosted policy by which its reply is judged.")] = None
    hosted_terms: A[str | None, doc("That policy's rules for evidence, as JSON, for whoever fetches it later.")] = None
    custom_id: A[str | None, doc("Of an item of a batch: the application's id for it.")] = None
    warm_up: A[bool | None, doc("True if it only prepares the provider, and asks for no output.")] = None
    written_inputs: A[
        list[str] | None,
        doc("If a bundle changed its input: `earlier_inputs` and `input_digest` as its caller wrote it."),
    ] = None


class Reply(Payload, kw_only=True):
    """The head of an HTTP reply."""

    status: int
    request_id: str | None = None
    headers: A[dict[str, str], doc("Only those on the allow-list.")] = {}


class Outcome(Payload, kw_only=True):
    """What the provider says of a call."""

    state: str
    reason: str | None = None
    provider_status: A[str | None, doc("The provider's own status or stop reason.")] = None
    refused: bool = False
    object_id: A[str | None, doc("The provider's id. It may repeat or be missing, so it is never a key.")] = None
    model: A[str | None, doc("As the reply names it.")] = None
    running: A[bool, doc("The reply is whole, and says that the job goes on at the provider.")] = False
    replayed: A[bool, doc("A resumed stream has begun again from the job's first event.")] = False


class UsageShare(Payload, kw_only=True):
    """Tokens of one step inside a call, such as a compaction or an advisor's turn."""

    kind: str
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None


class Usage(Payload, kw_only=True):
    """All that a call has used so far. Null is not reported; 0 is a reported zero."""

    certainty: A[str, doc("final, partial or unknown.")] = "unknown"
    input_tokens: A[int | None, doc("With cache reads, cache writes, tool-use prompts and every share.")] = None
    output_tokens: A[int | None, doc("With reasoning and every share.")] = None
    cached_input_tokens: A[int | None, doc("Cache reads, inside input_tokens.")] = None
    cache_write_tokens: A[int | None, doc("Inside input_tokens.")] = None
    reasoning_tokens: A[int | None, doc("Inside output_tokens.")] = None
    service_tier: str | None = None
    units: A[dict[str, int], doc("Other billable counts, such as web_search_requests.")] = {}
    shares: A[list[UsageShare], doc("Steps that the provider left out of its own totals.")] = []


class Tool(Payload, kw_only=True):
    """One use of a tool."""

    call_id: A[str | None, doc("Null where the provider sends none.")] = None
    name: str | None = None
    type: A[str | None, doc("The provider's item type.")] = None
    server: A[str | None, doc("The MCP server or namespace that the tool belongs to.")] = None
    is_error: A[bool, doc("Of a result: the tool failed.")] = False


class HostedTool(Payload, kw_only=True):
    """A tool that the application did not run. Later events with the same call_id update it."""

    call_id: A[str, doc("The provider's id, or one made up that is unique in the exchange.")]
    name: str
    executor: A[str, doc("provider or third_party.")]
    authority: A[str, doc("What it could reach, such as public_web, provider_sandbox or mcp:SERVER.")]
    billable_unit: A[str, doc("What the provider charges by, such as request, container or tokens.")]
    status: str | None = None


class Item(Payload, kw_only=True):
    """A thing in an agent session. Streams and lists overlap, and it counts once for each role and id."""

    role: A[str, doc("Such as turn, text, tool_request, tool_answer, hosted, usage or page.")]
    id: A[str, doc("The provider's. An answer has its request's, and a page the next page's cursor, if any.")]
    turn: A[str | None, doc("The provider's id of its turn.")] = None
    at: A[int | None, doc("By the provider's clock, in microseconds. Null for input that is still queued.")] = None


class Fault(Payload, kw_only=True):
    """An error as the provider classifies it."""

    code: str | None = None
    type: str | None = None


class Unknown(Payload, kw_only=True):
    """What could not be interpreted."""

    category: A[str, doc("event, item, delta, stop_reason, frame, endpoint, webhook, kind or record.")]
    type: A[str, doc("The name on the wire, or the name of the fault.")]
    api: str | None = None
    allowed_by: A[str | None, doc("Who allowed this type before it was written. Then it stops no run.")] = None


class Closing(Payload, kw_only=True):
    """How an exchange, an entry, a span or the use of a tool ended."""

    how: A[
        str,
        doc(
            "Exchange: eof, closed, abandoned, cancelled, broken, stopped or withheld. "
            "Entry: returned, suspended or raised. "
            "Span: one of those three, cancelled or abandoned. "
            "Tool: succeeded, refused, failed, waiting_for_approval, in_doubt or unconfirmed."
        ),
    ]
    error_type: A[str | None, doc("The exception's class, or a tool's error code.")] = None
    streams: A[int, doc("An entry E that says n opened the streams E.1 to E.n.")] = 0
    exception: A[str | None, doc("Of a tool: the class of what it raised, with its module.")] = None
    dropped: A[bool | None, doc("Of a refused write: the bundle that asked for it was stopped, and another may.")] = (
        None
    )


class Act(Payload, kw_only=True):
    """A decision by a person or a program."""

    value: A[str | None, doc("Of a verdict: accepted or rejected.")] = None
    actor: str | None = None
    stream_id: A[str | None, doc("With seq, the event that the decision is about.")] = None
    seq: int | None = None
    by_writer: A[bool, doc("Of a verdict: a writer's token gave it, so it overturns no operator's.")] = False
    tenant: A[str | None, doc("Whose run its writer took it for. It has no say in another tenant's.")] = None


class Score(Payload, kw_only=True):
    """A measure of a run's quality. It bears on no state."""

    name: str
    type: A[str, doc("number, boolean or category.")]
    value: A[str, doc("A finite number as JSON writes it, true or false, or the category.")]
    source: A[str, doc("Where it came from, such as application or operator.")] = "application"


class Order(Payload, kw_only=True):
    """What the writer of an entry or a verdict knew of the run's order."""

    clock: A[str, doc("Times on the same clock give the true order. An entry's streams all use its clock.")]
    seen: A[dict[str, int], doc("For some streams, the seq of an event that came before this one.")] = {}
    within: A[list[str], doc("Open entries that it is nested in, or whose headers it came with.")] = []
    overlaps: A[list[str], doc("Entries that were open on its machine, in a process that was alive.")] = []
    dead: A[list[str], doc("Open entries whose process was known to have ended.")] = []
    process: A[str | None, doc("Of an entry: by this a later process on its machine tells whether it lives.")] = None


class Expiry(Payload, kw_only=True):
    """What the sweeper saw. The expiry is void once the run holds more."""

    events: A[int, doc("How many events the run held, apart from acts that stand alone, such as this one.")]
    seqs: A[dict[str, int], doc("The last seq of each unfinished stream, for up to 1,000 of them.")] = {}
    entries: A[dict[str, int], doc("How many events each unfinished entry held in all its streams, likewise.")] = {}


class Use(Payload, kw_only=True):
    """A tool that a model or the application wants to run."""

    tool: str
    access: A[str, doc("read, write, hosted, or unknown for a tool that has no contract.")]
    version: A[str | None, doc("Of the contract.")] = None
    operation_id: A[str | None, doc("From tenant, tool and business key. Null if the arguments are invalid.")] = None
    digest: A[str | None, doc("SHA-256 of the validated arguments.")] = None
    request: A[str | None, doc("STREAM/N: the model's Nth request in that exchange, from 0.")] = None
    call_id: str | None = None
    amount: A[int, doc("Money, in the currency's smallest unit.")] = 0
    compensates: A[str | None, doc("The operation that this one undoes.")] = None
    short_digests: A[list[str] | None, doc("Its digests without parameters that it left at their defaults.")] = None
    aliases: A[list[str] | None, doc("Hashes by which code with another form of the key finds the operation.")] = None


class Decision(Payload, kw_only=True):
    """A policy's answer."""

    answer: A[str, doc("allowed, denied or needs_approval.")]
    stage: A[str, doc("proposal or effect; for hosted tools, request or evidence.")]
    policy_version: str
    principal: str | None = None
    rules: A[list[str], doc("The rules that decided.")] = []


class Approval(Payload, kw_only=True):
    """A person's leave for one operation, with one contract version and one digest."""

    id: str
    state: A[str, doc("open, granted, expired or denied. Denied after granted is a revocation.")] = "open"
    actor: str | None = None
    expires_at: A[int | None, doc("Of a grant, or the deadline of an open one. In microseconds since 1970.")] = None


class Attempt(Payload, kw_only=True):
    """One try at an operation."""

    operation_id: str
    number: A[int, doc("From 1, across all runs.")]
    digest: str | None = None
    receipt: A[str | None, doc("succeeded, failed, absent, not_sent or in_doubt.")] = None
    source: A[str | None, doc("Who says so: executor, reconcile, operator, provider, or earlier for a repeat.")] = None
    external_id: A[str | None, doc("What the system of record calls the effect.")] = None
    error: A[str | None, doc("A code.")] = None
    actor: str | None = None
    approval_id: A[str | None, doc("Of an intent: the approval that it spent.")] = None
    deadline: A[int | None, doc("Of an intent: after this the attempt is not sent. In microseconds.")] = None
    settles_at: A[int | None, doc("Of an intent: until then it may still land. In microseconds.")] = None
    duplicates: A[
        list[str], doc("The ids of its effects, if it had several. From an operator: they are dealt with.")
    ] = []


class Span(Payload, kw_only=True):
    """A named piece of the application's own code. A request or a tool's proposal inside one has only `parent`."""

    name: str = ""
    parent: A[str | None, doc("The stream of the span that it began in.")] = None
    trace_id: A[str | None, doc("With span_id, the application's active OpenTelemetry span.")] = None
    span_id: str | None = None


class Webhook(Payload, kw_only=True):
    """What a provider's signed delivery says. It is a hint, and never sets a call's state or usage."""

    provider: A[str, doc("openai, anthropic or gemini.")]
    id: A[str, doc("The webhook-id header, which every repeat of the delivery shares.")]
    type: A[str, doc("The name on the wire, or unreadable_webhook if the body names none.")]
    object_id: A[str | None, doc("The provider's id of what it is about.")] = None
    scheme: A[str, doc("v1 for a shared secret; v1a for a public key, which other customers share.")] = "v1"
    received_at: A[int, doc("By the receiver's clock, in microseconds since 1970.")]


class BatchResults(Payload, kw_only=True):
    """One file of a batch's results, read to its end. Its items are calls in child runs."""

    source: A[str, doc("output or errors.")]
    items: A[int, doc("How many different items it holds.")] = 0
    good: A[int, doc("How many of those completed or asked for a tool.")] = 0
    waiting: A[int, doc("How many of the good ones wait for a tool or an approval.")] = 0
    surplus: A[int, doc("Lines that repeat an item or name none.")] = 0
    ids: A[str, doc("The sum of the digests of its items' ids, modulo 2^128, in hexadecimal.")] = "0"
    good_ids: A[str, doc("Likewise of the good ones.")] = "0"


class Batch(Payload, kw_only=True):
    """What a request or a reply says of a batch of calls."""

    status: A[str | None, doc("The provider's own word.")] = None
    ending: A[str | None, doc("finished, failed, cancelled or expired. Null while it runs.")] = None
    total: A[int | None, doc("How many items it has.")] = None
    ids: A[str | None, doc("Of a request that lists its items: the sum of the digests of their ids.")] = None
    endpoint: A[str | None, doc("The path that its items are sent to, where the provider serves several.")] = None
    sources: A[dict[str, str], doc("Once it has ended, the file id of each source. Empty if it is no file.")] = {}
    results: BatchResults | None = None


class Detail(Payload, kw_only=True):
    """The rarer payloads. They sit in one nullable field because decoding costs time by the field."""

    entry: Entry | None = None
    labels: dict[str, str] | None = None
    child_run_id: str | None = None
    request: Request | None = None
    reply: Reply | None = None
    outcome: Outcome | None = None
    usage: Usage | None = None
    tool: Tool | None = None
    hosted: HostedTool | None = None
    error: Fault | None = None
    unknown: Unknown | None = None
    closing: Closing | None = None
    act: Act | None = None
    expiry: Expiry | None = None
    use: Use | None = None
    decision: Decision | None = None
    approval: Approval | None = None
    attempt: Attempt | None = None
    webhook: Webhook | None = None
    item: Item | None = None
    parts: A[int, doc("How many part events just before this one hold the start of its text and raw.")] = 0
    redacted: A[bool, doc("text or raw is not as it was on the wire.")] = False
    exact_text: A[bytes | None, doc("Set when text had lone surrogates, which read U+FFFD there: its WTF-8.")] = None
    order: Order | None = None
    score: Score | None = None
    span: Span | None = None
    batch: Batch | None = None
