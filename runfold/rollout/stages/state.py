"""A rollout's events, as the control log keeps them, and the pure fold from them to its state.

The log cannot refuse an append, so the fold arbitrates. An event that adds risk holds only if nothing has happened
since its operator looked: of two rivals the first in the log wins, and the other is void. An event that takes risk
away holds whatever has happened since, and names its bundle so that a repeat cannot hit another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Final, Literal

from pydantic import ConfigDict, Field, JsonValue

from runfold.projections.views.models import View
from runfold.schemas import RunfoldError

ROLLED_BACK: Final = "rolled back"

_Command = Literal[
    "adopt", "start", "advance", "share", "enable", "disable", "flag_off", "flag_on", "kill", "revive", "roll_back"
]
RolloutAction = Literal[_Command, "new_tools", "accept_tools"]
"""The last two are in the history, and change no state. See drift.py."""


class RolloutError(RunfoldError):
    """Nothing was changed. `reasons` has every one that was found."""

    def __init__(self, summary: str, *reasons: str) -> None:
        super().__init__(" ".join([summary, *reasons]))
        self.reasons = reasons


class BundleStoppedError(RolloutError):
    """The run's bundle was killed or rolled back, so the run was not entered."""


class Stage(StrEnum):
    """The stages of a rollout, in their only order."""

    PARITY = "parity"
    EVALUATION = "evaluation"
    SHADOW = "shadow"
    READ_ONLY = "read_only"
    CANARY = "canary"
    CAPABILITIES = "capabilities"
    PROMOTED = "promoted"

    @property
    def next(self) -> "Stage":
        return list(Stage)[list(Stage).index(self) + 1]


WITH_TRAFFIC: Final = (Stage.SHADOW, Stage.READ_ONLY, Stage.CANARY, Stage.CAPABILITIES)


class ScoreBar(View):
    """What a bar asks of the scores with one name."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    name: str = Field(min_length=1, max_length=255)
    at_least: float = 0.5
    """The least number that passes. True is 1, and false is 0."""
    passing: tuple[str, ...] = ()
    """The categories that pass."""
    max_below_percent: float | None = Field(default=None, ge=0, lt=100)
    """How many of the scored runs may fail it. By default, a run that fails it has a fault."""
    min_count: int = Field(default=0, ge=0, le=1000)
    """How many of each step's runs must have it."""
    judge: Literal["function", "model"] | None = None
    """The kind of the manifest's judge that gives it. Then no run is sound without it."""
    pair: bool = False
    """Whether that judge compares two runs, and so scores only shadows."""

    @property
    def title(self) -> str:
        return self.name + " (a model's judgement)" * (self.judge == "model")

    def applies(self, *, to_shadow: bool) -> bool:
        """Returns whether a run can get it. No user sees a shadow, and only a shadow has a pair."""
        return self.judge is not None if to_shadow else not self.pair


class TrafficCriteria(View):
    """What each step with traffic must show. It is fixed at the start, before any result is known."""

    min_runs: int = Field(default=20, ge=1, le=1000)
    max_fault_percent: float = Field(default=5, ge=0, lt=100)
    scores: tuple[ScoreBar, ...] = ()


class RolloutEvent(View):
    format: Literal[1] = 1
    workflow: str
    scripted: bool = False
    act: RolloutAction
    after: int
    """The revision of the rollout that the operator saw."""
    version: str | None = None
    """The version of the bundle that it is about."""
    bundle: dict[str, JsonValue] | None = None
    """The whole bundle, when it first appears, so that a rollback needs no file."""
    bar: TrafficCriteria | None = None
    stage: Stage | None = None
    percent: float | None = None
    capability: str | None = None
    evidence: dict[str, JsonValue] = {}
    id: str = ""
    """The control that stores the fields above gives this, the actor, the reason and the time."""
    actor: str = ""
    reason: str | None = None
    at: datetime = datetime.min.replace(tzinfo=UTC)
    void: str | None = None
    """Why it changed nothing. The fold says so; it is not stored."""


@dataclass(frozen=True)
class DeployedBundle:
    version: str
    capabilities: tuple[str, ...] = ()
    """The capabilities that were enabled beside the bundle's own."""


@dataclass(frozen=True)
class Candidate(DeployedBundle):
    bar: TrafficCriteria = field(default_factory=TrafficCriteria)
    stage: Stage = Stage.PARITY
    percent: float = 0
    step: str = ""
    """The id of the event that last added risk. Only runs labelled with it are evidence for the next."""


class Step(View):
    """A period in which a candidate had traffic."""

    candidate: Candidate
    stable_version: str
    since: datetime
    until: datetime | None = None


@dataclass(frozen=True)
class RolloutState:
    revision: int = 0
    """How many events have held."""
    releases: tuple[DeployedBundle, ...] = ()
    """The last is the stable one, and a rollback restores the one before."""
    ever_stable: tuple[str, ...] = ()
    candidate: Candidate | None = None
    is_on: bool = True
    stopped: Mapping[str, str] = field(default_factory=dict)
    """killed or rolled back, by version."""
    bundles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The JSON of each bundle, by version."""
    history: tuple[RolloutEvent, ...] = ()
    steps: Mapping[str, Step] = field(default_factory=dict)
    """By id, the earliest first."""

    @property
    def stable(self) -> DeployedBundle | None:
        return self.releases[-1] if self.releases else None

    @property
    def the_candidate(self) -> Candidate:
        if self.candidate is None:
            raise RolloutError("There is no candidate.", "See: runfold rollout start")
        return self.candidate

    def name_of(self, version: str | None) -> str:
        return str(self.bundles.get(version or "", {}).get("name", version))


def require(holds: object, summary: str, *reasons: str) -> None:
    if not holds:
        raise RolloutError(summary, *reasons)


def evolve(state: RolloutState, event: RolloutEvent) -> RolloutState:
    """Returns the state after the event, which ends its history, void or not.

    An operator asks this before writing, and the fold asks again in the log's order.
    """
    try:
        state = replace(_applied(state, event), revision=state.revision + 1, history=(*state.history, event))
    except RolloutError as void:
        return replace(state, history=(*state.history, event.model_copy(update={"void": str(void)})))
    steps = {id: each.model_copy(update={"until": each.until or event.at}) for id, each in state.steps.items()}
    if (live := state.candidate) and live.stage in WITH_TRAFFIC and state.is_on and live.version not in state.stopped:
        since = steps[live.step].since if live.step in steps else event.at
        steps[live.step] = Step(candidate=live, stable_version=state.releases[-1].version, since=since)
    return replace(state, steps=steps)


def _applied(state: RolloutState, event: RolloutEvent) -> RolloutState:
    if event.after != state.revision and not _takes_risk_away(state, event):
        rivals = [f"{each.actor} acted first ({each.act})." for each in state.history if not each.void]
        raise RolloutError(rivals[-1] if rivals else "The events before it are missing.")
    version, name, candidate = event.version or "", state.name_of(event.version), state.candidate
    stable, bundles = state.stable.version if state.stable else None, {**state.bundles, version: event.bundle or {}}
    match event.act:
        case "flag_off" | "flag_on":
            return replace(state, is_on=event.act == "flag_on")
        case "adopt" | "start" if event.bundle is None:
            raise RolloutError("It holds no bundle.")
        case "adopt":
            require(stable is None, f"The workflow runs {state.name_of(stable)}. Another bundle needs `start`.")
            return replace(state, bundles=bundles, releases=(DeployedBundle(version),), ever_stable=(version,))
        case "start":
            require(stable, "The workflow has no stable bundle. Name today's with: runfold rollout adopt")
            other = candidate and state.name_of(candidate.version)
            require(other is None, f"{other} is the candidate. Promote it or roll it back first.")
            require(version != stable, "It differs in no layer from the stable bundle.")
            _require_alive(state, version)
            candidate = Candidate(version, bar=event.bar or TrafficCriteria(), step=event.id)
            return replace(state, bundles=bundles, candidate=candidate)
        case _ if version not in state.bundles:
            raise RolloutError(f"The rollout has no bundle {version}.")
        case "kill":
            return replace(state, stopped={version: "killed", **state.stopped})
        case "revive":
            require(version in state.stopped, f"{name} is neither killed nor rolled back.")
            return replace(state, stopped={each: how for each, how in state.stopped.items() if each != version})
        case "roll_back":
            releases = tuple(each for each in state.releases if each.version != version)
            require(releases, f"No bundle came before {name}. To stop it: runfold rollout kill")
            if candidate and version in (candidate.version, stable):  # Without the latter, it has no baseline.
                candidate = None
            stopped = {**state.stopped, version: ROLLED_BACK}
            return replace(state, releases=releases, candidate=candidate, stopped=stopped)
    if candidate is None or candidate.version != version:
        raise RolloutError(f"{name} is not the candidate.")
    if (candidate := _stepped(state, candidate, event)).stage != Stage.PROMOTED:
        return replace(state, candidate=candidate)
    releases = *state.releases, DeployedBundle(version, candidate.capabilities)
    return replace(state, releases=releases, ever_stable=(*state.ever_stable, version), candidate=None)


def _takes_risk_away(state: RolloutState, event: RolloutEvent) -> bool:
    if event.act == "share":
        return state.candidate is not None and (event.percent or 0) < state.candidate.percent
    # A rollback that rests on evidence holds only for the state that it judged.
    return event.act in ("flag_off", "kill", "disable") or (event.act == "roll_back" and not event.evidence)


def _stepped(state: RolloutState, candidate: Candidate, event: RolloutEvent) -> Candidate:
    if not _takes_risk_away(state, event):
        _require_alive(state, candidate.version)
        require(state.is_on, "The flag is off. Turn it on first.")
        candidate = replace(candidate, step=event.id)
    stage, enabled, capability = candidate.stage, candidate.capabilities, event.capability or ""
    match event.act:
        case "advance":
            require(event.stage == stage.next, f"After {stage} comes {stage.next}, and no stage can be skipped.")
            return replace(candidate, stage=stage.next, percent=event.percent or 0)
        case "share":
            require(stage in WITH_TRAFFIC, f"The {stage} stage has no traffic.")
            require(event.percent != candidate.percent, f"The share is {candidate.percent:g}% already.")
            return replace(candidate, percent=event.percent or 0)
        case "enable":
            require(stage == Stage.CAPABILITIES, "Capabilities come after the canary. Advance first.")
            require(capability not in enabled, f"{capability} is enabled already.")
            return replace(candidate, capabilities=(*enabled, capability))
        case "disable":
            require(capability in enabled, f"{capability} is not enabled.")
            return replace(candidate, capabilities=tuple(e for e in enabled if e != capability), step=event.id)
    return candidate


def _require_alive(state: RolloutState, version: str) -> None:
    how = state.stopped.get(version)
    require(how is None, f"{state.name_of(version)} was {how}. If it was not at fault: runfold rollout revive")
