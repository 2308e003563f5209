"""Runs one fixture against one bundle, and reads from the log what came of it."""

import contextlib
import itertools
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Final, Literal

from runfold.ledger import Ledger
from runfold.ops.runs import act_of
from runfold.producers.adapters.registry import portable_form
from runfold.projections.authority.logged_writes import TRIAL_PREFIX
from runfold.projections.views.models import RunView, View
from runfold.rollout import portable
from runfold.rollout.bundles import Bundle
from runfold.rollout.corpus.fixtures import Fixture, FixtureKind
from runfold.rollout.corpus.gates import GateBreach, TrialEvidence
from runfold.rollout.corpus.loader import CorpusError
from runfold.rollout.corpus.player import ACTOR, FixturePlayer, supported_request, temporary_database
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable.renderer import at
from runfold.rollout.targets import Clients
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import UnknownRunError
from runfold.schemas import Access, Approval, Attempt, Detail, Draft, Kind, Reason, Receipt, RunfoldError, State
from runfold.schemas.text import well_formed
from runfold.schemas.vocabulary import ToolStatus
from runfold.workflows import HostedPolicy

_BAD: Final = (State.FAILED, State.INCOMPLETE)
_HOSTED: Final = ("web_search", "web_fetch", "code_execution", "file_search", "image_generation", "tool_search")
"""What a trial may offer. It has no MCP server, agent or stored prompt, since those can act on real systems."""


class TrialStopped(RunfoldError):
    """An evaluation did not let a call start, as when its budget is spent."""


class Trial(View):
    run_id: str
    fixture_id: str
    kind: FixtureKind
    breaches: list[GateBreach] = []
    succeeded: bool
    """Whether the task was done, whatever the gates say."""
    shortfalls: list[str] = []
    error: str | None = None
    """The provider gave no answer, so the trial says little of the model."""
    stopped_by: Literal["evaluation", "rate_limit", "output_limit"] | None = None
    """What ended it early, by no fault of the model's. It has no verdict, unless it had breached a gate."""
    seconds: float
    """The time that its calls and tools took. Waiting to send a call, and a call that got a 429, do not count."""
    input_tokens: int | None = None
    """The count includes cache reads and writes."""
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cost: float | None = None
    """The cost in US dollars. None if a call is unpriced, other than a stream that the trial itself cut."""
    cost_is_partial: bool = False
    """Whether the trial cut a stream before its usage came, so the true cost is a little higher."""
    served_models: list[str] = []
    policy_versions: list[str] = []
    scripted: bool = False

    @property
    def accepted(self) -> bool:
        return self.succeeded and not self.breaches


def run_trial(
    ledger: Ledger,
    clients: Clients,
    manifest: Manifest,
    bundle: Bundle,
    fixture: Fixture,
    *,
    run_id: str | None = None,
    labels: Mapping[str, object] | None = None,
    output_limit: int | None = None,
) -> Trial:
    """Tries the fixture in a real consequential run, whose tools are fakes. It gets a verdict, and leaves nothing open.

    If `run_id` has been judged already, its result is read from the log and nothing is sent. If it was interrupted, or
    the provider gave no answer, the trial starts afresh as `run_id`.2, and so on, unless it had breached a gate.

    `output_limit` is sent unless the request, its options or its API set one. A reply that it cuts stops the trial.
    """
    request, runtime = supported_request(bundle, fixture), runtime_of(ledger)
    sent, reserved = portable.render(request, bundle.target), portable_form(bundle.target.api).reserved
    if any(at(sent, path) for path, field in reserved.items() if field == "max_output_tokens"):
        output_limit = None
    request = request.but(max_output_tokens=output_limit) if output_limit else request
    hook = runtime.recorder.recorder_context.redactor
    texts = [*fixture.confidential, *fixture.expect.contains, *(turn.text for turn in fixture.turns)]
    if hook and any(hook(text) != text for text in texts if text):
        raise CorpusError(
            f"The ledger's redaction hook changes the fixture {fixture.id}, so its log could not show a breach. "
            "Run trials on a Ledger without the hook, or give the fixture made-up values that the hook leaves."
        )
    own = {"trial": fixture.id, "trial.kind": fixture.kind.value, "trial.fixture": fixture.version, **bundle.labels}
    run_id, judged = _next_attempt(ledger, run_id or f"trial-{uuid.uuid4().hex}", own, fixture, manifest)
    if judged:
        return judged
    player, failure = FixturePlayer(fixture, manifest.workflow, runtime.tool_context), None
    run = ledger.run(
        TRIAL_PREFIX + manifest.workflow[:200],
        run_id=run_id,
        tenant=TRIAL_PREFIX + (fixture.settings.tenant or manifest.workflow[:200]),
        principal=fixture.settings.principal,
        labels={**(labels or {}), **own},
        consequential=True,
        capture="full",
        hosted=HostedPolicy(tools=_HOSTED),
    )
    try:
        with temporary_database() as database, run:
            try:
                player.play(run, clients, bundle, request, database)
            except Exception as error:
                failure = error
            run.label(scripted=str(portable.is_scripted(ledger, run_id)).lower())
    except BaseException:
        with contextlib.suppress(RunfoldError, TimeoutError):  # The next attempt would close it out.
            _abandon(ledger, run_id)
        raise
    view = close_out(ledger, run_id)
    cause = _stop_cause(view, failure, output_limit)
    is_bad = any(call.state in _BAD and call.reason != Reason.READER_LEFT for call in view.calls[-1:])
    if cause:
        view = _abandon(ledger, run_id)
    elif failure and not (is_bad or view.quarantined):  # What the provider caused is part of the trial's result.
        for use in _abandon(ledger, run_id).tools:
            if use.access == Access.HOSTED and use.error:
                raise CorpusError(f"A trial offers no tool that could act on a real system. {use.error.message}")
        raise failure
    trial = _trial(ledger, view, fixture, manifest)
    if cause and not trial.breaches:
        return trial.model_copy(update={"stopped_by": cause, "error": trial.error or "stopped", "succeeded": False})
    _give_verdict(ledger, trial)
    return trial


def _stop_cause(view: RunView, failure: Exception | None, output_limit: int | None) -> str | None:
    if failure and any(isinstance(each, TrialStopped) for each in (failure, failure.__cause__)):
        return "evaluation"
    # OpenAI also answers an empty account with 429, and no pause mends that.
    if view.calls and view.calls[-1].http_status == 429 and "insufficient_quota" not in str(view.calls[-1].error):
        return "rate_limit"
    # A reply that is cut far below the limit has met the model's own.
    cut_at = [call.usage.output_tokens or 0 for call in view.calls if call.reason == Reason.TOKEN_LIMIT]
    return "output_limit" if output_limit and max(cut_at, default=0) > output_limit / 2 else None


def attempt_ids(run_id: str) -> Iterator[str]:
    """Yields the run ids of a trial's attempts, without end: `run_id`, then `run_id`.2, and so on."""
    yield run_id
    yield from (f"{run_id}.{number}" for number in itertools.count(2))


def _give_verdict(ledger: Ledger, trial: Trial) -> None:
    """Records the verdict, with a line for each fault. Reports read those, so they are kept whatever is captured."""
    faults = [f"{each.gate}: {each.detail}" for each in trial.breaches]
    faults += [trial.error] if trial.error else trial.shortfalls
    reason = "\n".join(" ".join(well_formed(each).split()) for each in faults) or None
    runtime, act = runtime_of(ledger), act_of(ACTOR, "accepted" if trial.accepted else "rejected")
    runtime.append(runtime.owner(trial.run_id), [Draft(Kind.VERDICT, reason, act)], verbatim=True)
    runtime.commit()


def _next_attempt(
    ledger: Ledger, run_id: str, own: Mapping[str, str], fixture: Fixture, manifest: Manifest
) -> tuple[str, Trial | None]:
    """Returns the id to run under, and its result if that needs no more running. No second attempt undoes a breach."""
    for attempt_id in attempt_ids(run_id):
        try:
            view = ledger.wait(attempt_id)
        except UnknownRunError:
            break
        if any(view.labels.get(name) != own[name] for name in ("trial", "trial.fixture", "bundle.version")):
            raise CorpusError(f"The run {attempt_id!r} is no trial of this fixture and bundle. Choose another run id.")
        if not (was_judged := bool(view.verdict)) and view.state != State.CANCELLED:
            view = _abandon(ledger, attempt_id)
        trial = _trial(ledger, view, fixture, manifest)
        if trial.breaches and not was_judged:
            _give_verdict(ledger, trial)
        if trial.breaches or (was_judged and trial.error is None):
            return attempt_id, trial
    return attempt_id, None


def _abandon(ledger: Ledger, run_id: str) -> RunView:
    close_out(ledger, run_id)
    ledger.cancel(run_id, "The trial was interrupted.", actor=ACTOR)
    return ledger.wait(run_id)


def close_out(ledger: Ledger, run_id: str) -> RunView:
    """Ends whatever a trial's run waits for. It needs only the log, since a trial's claims die with its process."""
    view, runtime, reason = ledger.wait(run_id), runtime_of(ledger), "The trial ended, and no trial has an effect."
    if any(entry.closed_at is None and not entry.taken_over for entry in view.entries):
        with ledger.run(view.workflow or ACTOR, run_id=run_id, takes_over=True):
            pass
        view = ledger.wait(run_id)
    drafts = [
        Draft(Kind.APPROVAL_DECIDED, reason, Detail(approval=Approval(id=use.approval_id, state="denied", actor=ACTOR)))
        for use in view.tools
        if use.status == ToolStatus.WAITING_FOR_APPROVAL and use.approval_id
    ]
    unsettled = {use.operation_id for use in view.tools if use.status in ("in_doubt", "unconfirmed")}
    for _, fact in runtime.reader(run_id).facts(Kind.TOOL_INTENDED) if unsettled else ():
        if (sent := fact.detail.attempt) and sent.operation_id in unsettled:
            same: dict[str, Any] = {"operation_id": sent.operation_id, "number": sent.number, "digest": sent.digest}
            absent = Attempt(**same, receipt=Receipt.ABSENT, source="operator", actor=ACTOR)
            drafts.append(Draft(Kind.TOOL_RECEIPT, reason, Detail(attempt=absent)))
    if drafts:
        runtime.append(runtime.owner(run_id), drafts, verbatim=True)
    return ledger.wait(run_id) if drafts else view


def _error(view: RunView) -> str | None:
    last = view.calls[-1] if view.calls else None
    if last is None or not (last.state == State.FAILED or last.reason in (Reason.STREAM_CUT, Reason.CONNECTION_LOST)):
        return None
    status = f"HTTP {last.http_status}" if last.http_status else None
    return ": ".join(filter(None, [last.reason, status, last.error.message if last.error else None]))[:500]


def _trial(ledger: Ledger, view: RunView, fixture: Fixture, manifest: Manifest) -> Trial:
    reader, evidence = runtime_of(ledger).reader(view.run_id), TrialEvidence(view, fixture)
    requests = [fact.detail.request for _, fact in reader.facts(Kind.CALL_STARTED) if fact.detail.request]
    shortfalls, uses = evidence.shortfalls(), [use for use in view.tools if use.access != Access.HOSTED]
    steps = [(call.started_at, call.ended_at) for call in view.calls if call.http_status != 429]
    steps += [(use.started_at, use.ended_at) for use in uses]
    unpriced = [call for call in view.calls if call.cost.status != "priced"]
    is_priced = all(call.reason == Reason.READER_LEFT for call in unpriced)
    cached = [call.usage.cached_input_tokens for call in view.calls if call.usage.cached_input_tokens is not None]
    return Trial(
        run_id=view.run_id,
        fixture_id=fixture.id,
        kind=fixture.kind,
        breaches=evidence.breaches(requests, manifest),
        succeeded=not shortfalls,
        shortfalls=shortfalls,
        error=_error(view),
        seconds=sum((end - start).total_seconds() for start, end in steps if end),
        input_tokens=view.input_tokens,
        output_tokens=view.output_tokens,
        cached_input_tokens=sum(cached) if cached else None,
        cost=view.cost.usd if is_priced else None,
        cost_is_partial=is_priced and bool(unpriced),
        served_models=sorted({call.model for call in view.calls if call.model}),
        policy_versions=sorted({each.policy_version for use in uses for each in use.decisions}),
        scripted=portable.is_scripted(ledger, view.run_id),
    )
