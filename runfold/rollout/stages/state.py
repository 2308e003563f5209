"""A rollout's events, as the control log keeps them, and the pure fold from them to its state.

The log cannot refuse an append, so the fold arbitrates. An event that adds risk holds only if nothing has happened
since its operator looked: of two rivals the first in the log wins, and the other is void. An event that takes risk
away holds whatever has happened since, and names its bundle so that a repeat cannot hit another.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Any, Final, Literal

from pydantic import JsonValue

from runfold.projections.views.models import View
from runfold.rollout.stages.bar import TrafficCriteria
from runfold.schemas import RunfoldError

KILLED: Final = "killed"
ROLLED_BACK: Final = "rolled back"


class RolloutError(RunfoldError):
    """Nothing was changed. `reasons` has every one that was found."""

    def __init__(self, summary: str, *reasons: str) -> None:
        super().__init__(summary, *reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return " ".join(self.args)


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
        stages = list(Stage)
        return stages[stages.index(self) + 1]


WITH_TRAFFIC: Final = (Stage.SHADOW, Stage.READ_ONLY, Stage.CANARY, Stage.CAPABILITIES)


class RolloutAction(StrEnum):
    ADOPT = "adopt"
    START = "start"
    ADVANCE = "advance"
    SHARE = "share"
    ENABLE = "enable"
    DISABLE = "disable"
    FLAG_OFF = "flag_off"
    FLAG_ON = "flag_on"
    KILL = "kill"
    REVIVE = "revive"
    ROLL_BACK = "roll_back"
    NEW_TOOLS = "new_tools"
    ACCEPT_TOOLS = "accept_tools"
    """These two are in the history, and change no state. See drift.py."""


class RolloutChange(View):
    """An action, as the value of a control stores it."""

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


class RolloutEvent(RolloutChange):
    id: str
    actor: str
    reason: str | None = None
    at: datetime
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


@dataclass(frozen=True)
class RolloutState:
    revision: int = 0
    """How many events have held."""
    releases: tuple[DeployedBundle, ...] = ()
    """The last is the stable one, and a rollback restores the one before."""
    candidate: Candidate | None = None
    is_on: bool = True
    stopped: Mapping[str, str] = field(default_factory=dict)
    """KILLED or ROLLED_BACK, by version."""
    bundles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The JSON of each bundle, by version."""
    history: tuple[RolloutEvent, ...] = ()

    @property
    def stable(self) -> DeployedBundle | None:
        return self.releases[-1] if self.releases else None

    def name_of(self, version: str | None) -> str:
        return str(self.bundles.get(version or "", {}).get("name", version))


class VoidEventError(Exception):
    """An event changes nothing. The message says why."""


def fold_rollout(events: Iterable[RolloutEvent]) -> RolloutState:
    state = RolloutState()
    for event in events:
        state = evolve(state, event)
    return state


def evolve(state: RolloutState, event: RolloutEvent) -> RolloutState:
    try:
        return replace(apply_event(state, event), revision=state.revision + 1, history=(*state.history, event))
    except VoidEventError as void:
        return replace(state, history=(*state.history, event.model_copy(update={"void": str(void)})))


def apply_event(state: RolloutState, event: RolloutEvent) -> RolloutState:
    """Returns the state after the event, or raises VoidEventError.

    An operator asks this before writing, and the fold asks again in the log's order.
    """
    if event.after != state.revision and not _takes_risk_away(state, event):
        latest = next((each for each in reversed(state.history) if not each.void), None)
        raise VoidEventError(
            f"{latest.actor} acted first ({latest.act})." if latest else "The events before it are missing."
        )
    version = event.version or ""
    match event.act:
        case RolloutAction.FLAG_OFF | RolloutAction.FLAG_ON:
            return replace(state, is_on=event.act == RolloutAction.FLAG_ON)
        case RolloutAction.ADOPT | RolloutAction.START:
            return _introduced(state, event, version)
    _require(version in state.bundles, f"The rollout has no bundle {version}.")
    match event.act:
        case RolloutAction.KILL:
            return replace(state, stopped={version: KILLED, **state.stopped})
        case RolloutAction.REVIVE:
            _require(version in state.stopped, f"{state.name_of(version)} is neither killed nor rolled back.")
            return replace(state, stopped={each: how for each, how in state.stopped.items() if each != version})
        case RolloutAction.ROLL_BACK:
            return _rolled_back(state, version)
    candidate = state.candidate
    if candidate is None or candidate.version != version:
        raise VoidEventError(f"{state.name_of(version)} is not the candidate.")
    return _stepped(state, candidate, event)


def _takes_risk_away(state: RolloutState, event: RolloutEvent) -> bool:
    if event.act == RolloutAction.SHARE:
        return state.candidate is not None and (event.percent or 0) < state.candidate.percent
    if event.act == RolloutAction.ROLL_BACK:  # One that rests on evidence holds only for the state that it judged.
        return not event.evidence
    return event.act in (RolloutAction.FLAG_OFF, RolloutAction.KILL, RolloutAction.DISABLE)


def _introduced(state: RolloutState, event: RolloutEvent, version: str) -> RolloutState:
    _require(event.bundle is not None, "It holds no bundle.")
    known = replace(state, bundles={**state.bundles, version: event.bundle or {}})
    if event.act == RolloutAction.ADOPT:
        if state.stable is not None:
            raise VoidEventError(
                f"The workflow runs {state.name_of(state.stable.version)}. Another bundle needs `start`."
            )
        return replace(known, releases=(DeployedBundle(version),))
    if state.stable is None:
        raise VoidEventError("The workflow has no stable bundle. Name today's with: runfold rollout adopt")
    if state.candidate is not None:
        raise VoidEventError(
            f"{state.name_of(state.candidate.version)} is the candidate. Promote it or roll it back first."
        )
    _require(version != state.stable.version, "It differs in no layer from the stable bundle.")
    _require_alive(state, version)
    return replace(known, candidate=Candidate(version, bar=event.bar or TrafficCriteria(), step=event.id))


def _rolled_back(state: RolloutState, version: str) -> RolloutState:
    releases = tuple(each for each in state.releases if each.version != version)
    _require(bool(releases), f"No bundle came before {state.name_of(version)}. To stop it: runfold rollout kill")
    candidate = state.candidate
    if candidate and (candidate.version == version or releases[-1] != state.stable):  # Its baseline is gone.
        candidate = None
    return replace(state, releases=releases, candidate=candidate, stopped={**state.stopped, version: ROLLED_BACK})


def _stepped(state: RolloutState, candidate: Candidate, event: RolloutEvent) -> RolloutState:
    if not _takes_risk_away(state, event):
        _require_alive(state, candidate.version)
        _require(state.is_on, "The flag is off. Turn it on first.")
        candidate = replace(candidate, step=event.id)
    enabled, capability = candidate.capabilities, event.capability or ""
    match event.act:
        case RolloutAction.ADVANCE:
            stage = candidate.stage.next
            _require(event.stage == stage, f"After {candidate.stage} comes {stage}, and no stage can be skipped.")
            if stage == Stage.PROMOTED:
                return replace(
                    state, releases=(*state.releases, DeployedBundle(candidate.version, enabled)), candidate=None
                )
            candidate = replace(candidate, stage=stage, percent=event.percent or 0)
        case RolloutAction.SHARE:
            _require(candidate.stage in WITH_TRAFFIC, f"The {candidate.stage} stage has no traffic.")
            _require(event.percent != candidate.percent, f"The share is {candidate.percent:g}% already.")
            candidate = replace(candidate, percent=event.percent or 0)
        case RolloutAction.ENABLE:
            _require(candidate.stage == Stage.CAPABILITIES, "Capabilities come after the canary. Advance first.")
            _require(capability not in enabled, f"{capability} is enabled already.")
            candidate = replace(candidate, capabilities=(*enabled, capability))
        case RolloutAction.DISABLE:
            _require(capability in enabled, f"{capability} is not enabled.")
            candidate = replace(candidate, capabilities=tuple(e for e in enabled if e != capability), step=event.id)
    return replace(state, candidate=candidate)


def _require_alive(state: RolloutState, version: str) -> None:
    how = state.stopped.get(version)
    _require(how is None, f"{state.name_of(version)} was {how}. If it was not at fault: runfold rollout revive")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise VoidEventError(otherwise)
