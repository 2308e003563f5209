"""Chooses the bundle that a run gets. The choice is pure, and a pin in the database makes it last."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, Self

from runfold.producers.tap.playback import PlaybackError, PlaybackTransport
from runfold.projections.views.models import View
from runfold.rollout.bundles import Bundle
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.drift import ORIGIN_LABEL, Drift
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import ROLLED_BACK, BundleStoppedError, RolloutError, RolloutState, Stage
from runfold.runtime.access import runtime_of
from runfold.schemas.names import TWIN_LABEL
from runfold.util.config_files import FileError
from runfold.workflows.authority.pins import MOVED_LABEL as MOVED_LABEL
from runfold.workflows.authority.pins import ROLE_LABEL, Pin, pin_of, pinned, twin_id

RunRole = Literal["stable", "shadow", "read_only", "canary"]
MoveCause = Literal["write", "failure", "unsupported", "stopped"]
Admits = Callable[[Bundle], bool]
"""Whether a candidate may serve with the application's tools."""

STEP_LABEL: Final = "rollout.step"
MOVED_TO_LABEL: Final = "rollout.moved_to"
FAULT_LABEL: Final = "rollout.fault"
ATTACHED_LABEL: Final = "rollout.attached"
REDO: Final = "Do its work in a new run: no guarded tool repeats a write."

_CAPABILITIES_LABEL: Final = "rollout.capabilities"

_ROLES: Final[dict[Stage, RunRole]] = {
    Stage.SHADOW: "shadow",
    Stage.READ_ONLY: "read_only",
    Stage.CANARY: "canary",
    Stage.CAPABILITIES: "canary",
}
CONTROL_AGE_S: Final = 5.0

logger: Final = logging.getLogger("runfold")


class Assignment(View):
    """What a run keeps from its first entry on."""

    version: str
    role: RunRole
    capabilities: tuple[str, ...] = ()
    step: str | None = None
    attached: str | None = None
    """For an attached run, a digest of its id. Its children have the same."""
    moved: MoveCause | None = None
    """Why the attached run has left the bundle that it began on."""
    moved_from: str | None = None

    @property
    def is_read_only(self) -> bool:
        return self.role in ("shadow", "read_only")

    @property
    def labels(self) -> dict[str, str]:
        """A run that has moved keeps the labels of its first assignment, as evidence of that bundle."""
        if self.moved:
            return {MOVED_LABEL: self.moved, MOVED_TO_LABEL: self.version}
        labels = {ROLE_LABEL: self.role, STEP_LABEL: self.step, _CAPABILITIES_LABEL: ",".join(self.capabilities)}
        labels[ATTACHED_LABEL] = self.attached and "true"
        return {name: value for name, value in labels.items() if value}

    @classmethod
    def named_in(cls, labels: Mapping[str, str]) -> Self:
        capabilities = tuple(filter(None, labels.get(_CAPABILITIES_LABEL, "").split(",")))
        named = {"version": _version_in(labels), "role": labels[ROLE_LABEL], "step": labels.get(STEP_LABEL)}
        return cls.model_validate(named | {"capabilities": capabilities})


def _version_in(labels: Mapping[str, str]) -> str:
    return labels.get(ORIGIN_LABEL) or labels["bundle.version"]


def stable_assignment(state: RolloutState) -> Assignment:
    if state.stable is None:
        raise RolloutError("The workflow has no stable bundle.", "Name today's with: runfold rollout adopt")
    return Assignment(version=state.stable.version, role="stable", capabilities=state.stable.capabilities)


def candidate_assignment(state: RolloutState, key: str) -> Assignment | None:
    """Returns the candidate's assignment if the key is within its share.

    A key's place among all keys is fixed for a candidate, so a wider share keeps those that a narrower one had.
    """
    candidate = state.candidate
    if candidate is None or candidate.stage not in _ROLES or not state.is_on or candidate.version in state.stopped:
        return None
    hashed = hashlib.sha256(f"{candidate.version}/{key}".encode(errors="surrogatepass")).digest()
    if int.from_bytes(hashed[:6]) / 2**48 * 100 >= candidate.percent:
        return None
    role = _ROLES[candidate.stage]
    return Assignment(version=candidate.version, role=role, capabilities=candidate.capabilities, step=candidate.step)


def stop_reason(state: RolloutState, version: str) -> str | None:
    return f"The bundle {state.name_of(version)} was {state.stopped[version]}." if version in state.stopped else None


class Assigner:
    """Assigns runs to bundles, and pins them there. Every method may wait for the log and the database."""

    def __init__(self, rollout_log: RolloutLog) -> None:
        self._log, self._tool_context = rollout_log, runtime_of(rollout_log.ledger).tool_context
        self.drift = Drift(rollout_log)

    def check_shared(self) -> None:
        if not self._tool_context.is_shared:
            raise RolloutError("With RUNFOLD_KAFKA, a rollout needs PostgreSQL in RUNFOLD_DATABASE_URL.")

    def assign(self, run_id: str, key: str, admits: Admits) -> tuple[str, Assignment, Assignment | None]:
        """Returns the run to enter, its assignment, and that of its shadow if it gets one."""
        self.check_shared()
        self._log.current(within=CONTROL_AGE_S)
        if pin := self._pin_for(run_id):
            return pin.run_id, self._resumed(pin), None
        assignment = self.candidate(run_id, key, admits)
        if assignment and runtime_of(self._log.ledger).owner(run_id).workflow:
            assignment = None  # It began before the rollout, or beside it.
        if assignment and assignment.role != "shadow" and (held := self.pin(run_id, assignment)):
            return run_id, held, None
        return run_id, self._stable(run_id), assignment if assignment and assignment.role == "shadow" else None

    def successor(self, earlier_id: str) -> Assignment:
        """Returns the assignment of the run that takes a read-only run's work over."""
        return self._stable(twin_id(earlier_id, "stable"))

    def bundle(self, version: str) -> Bundle:
        return self._log.bundle(self._log.cached(), version)

    def candidate(self, run_id: str, key: str, admits: Admits) -> Assignment | None:
        assignment = candidate_assignment(self._log.cached(), key)
        return assignment if assignment and admits(self.bundle(assignment.version)) else None

    def stable(self, run_id: str) -> Assignment:
        return stable_assignment(self._log.cached())

    def stop_reason(self, run_id: str, assignment: Assignment) -> str | None:
        """Returns why the run may start no write on this bundle. It answers from memory."""
        try:
            return stop_reason(self._log.cached(), assignment.version)
        except RolloutError as error:
            return str(error)

    def releases_of(self, model: object) -> list[Bundle]:
        """Returns the bundles that are or were stable and have this model. An SDK may add or drop a path."""
        name, bundles = str(model).rpartition("/")[2], self.releases()
        return [each for each in bundles if each.target.model.rpartition("/")[2] == name]

    def releases(self) -> list[Bundle]:
        return [self.bundle(each.version) for each in self._log.cached().releases]

    def _pin_for(self, run_id: str) -> Pin | None:
        """Returns the run's pin, or that of the run that took over.

        The latter may outlive the first, which retention prunes sooner.
        """
        pin = pin_of(self._tool_context, run_id)
        return pin if pin and not pin.read_only else pin_of(self._tool_context, twin_id(run_id, "stable")) or pin

    def _stable(self, run_id: str) -> Assignment:
        for within in (CONTROL_AGE_S, 0):  # A block can be ahead of what this process has read of the log.
            state = self._log.current(within=within)
            if state.stable and (assignment := self.pin(run_id, stable_assignment(state))):
                return assignment
        stop = (
            stop_reason(state, version := stable_assignment(state).version)
            or f"{state.name_of(version)} is still blocked."
        )
        raise BundleStoppedError(f"No run of {self._log.workflow} can start.", stop, "Roll it back, or revive it.")

    def pin(self, run_id: str, assignment: Assignment) -> Assignment | None:
        """Pins the run, and returns the assignment that holds. Returns None if the bundle is stopped."""
        if assignment.version in self._log.cached().stopped:
            return None
        held = pinned(self._tool_context, wanted := self.pin_with(run_id, assignment))
        return None if held is None else assignment if held == wanted else self._resumed(held)

    def pin_with(self, run_id: str, assignment: Assignment) -> Pin:
        terms = assignment.model_dump_json(exclude_none=True)
        return Pin(run_id, self._log.scope(assignment.version), assignment.is_read_only, terms)

    def _resumed(self, pin: Pin) -> Assignment:
        assignment = Assignment.model_validate_json(pin.terms) if pin.terms else None
        if assignment is None or pin.scope != self._log.scope(assignment.version):
            raise RolloutError(f"The run {pin.run_id!r} belongs to another rollout.", "Give this one another id.")
        state = self._log.current()
        if stop := stop_reason(state, assignment.version):
            is_final = state.stopped[assignment.version] == ROLLED_BACK
            remedy = REDO if is_final else "Revive it, or roll it back."
            raise BundleStoppedError(f"The run {pin.run_id!r} cannot go on.", stop, remedy)
        return assignment


class _RecordedRun(View):
    run_id: str
    workflow: str | None
    labels: dict[str, str]
    bundles: dict[str, dict[str, Any]]
    """All of its workflow's, by version."""
    moved_after: int | None
    """How many model calls and tool uses came before an attached run moved."""


class PlaybackAssigner(Assigner):
    """Gives a played run the bundle and the role that the recorded run had, whatever has happened since."""

    def __init__(self, rollout_log: RolloutLog, transport: PlaybackTransport, manifest: Callable[[], Manifest]) -> None:
        super().__init__(rollout_log)
        runs = (
            run for run in map(_RecordedRun.model_validate, transport.served) if run.workflow == rollout_log.workflow
        )
        self._runs, self._manifest, self._played_id = {run.run_id: run for run in runs}, manifest, transport.run_id
        self._requests: dict[str, list[Assignment]] = {}
        """The played assignments of a run and of its twin, by the id that the application gave."""
        for run in self._runs.values():
            self._requests.setdefault(run.labels.get(TWIN_LABEL, run.run_id), []).append(
                Assignment.named_in(run.labels)
            )
        self._in_turn = itertools.cycle(self._requests.values())

    def _recorded(self, run_id: str) -> _RecordedRun:
        return self._runs.get(run_id) or next(iter(self._runs.values()))

    def candidate(self, run_id: str, key: str, admits: Admits) -> Assignment | None:
        """An attached shadow is played in the real run's place, where the recording refuses its write."""
        own = Assignment.named_in(self._recorded(run_id).labels)
        return own.model_copy(update={"role": "canary"}) if own.role == "shadow" else own

    def stable(self, run_id: str) -> Assignment:
        labels = self._recorded(run_id).labels
        return Assignment(version=labels.get(MOVED_TO_LABEL) or _version_in(labels), role="stable")

    def stop_reason(self, run_id: str, assignment: Assignment) -> str | None:
        """Stops an attached run's bundle once the played run has got as far as the recorded one had."""
        run = self._recorded(run_id)
        was_stopped = run.labels.get(MOVED_LABEL) in ("stopped", "unsupported")
        if not was_stopped or run.moved_after is None or assignment.version != _version_in(run.labels):
            return None
        played = self._log.ledger.view(run_id)
        is_due = (len(played.calls) + len(played.tools) if played else 0) >= run.moved_after
        return "The recorded run left its bundle here." if is_due else None

    def releases(self) -> list[Bundle]:
        runs = [run for run in self._runs.values() if ATTACHED_LABEL in run.labels]
        if not runs or runs[0].bundles:
            return [Bundle.model_validate(each) for run in runs[:1] for each in run.bundles.values()]
        manifest = self._manifest()
        return [Bundle.load(path, manifest) for path in sorted((manifest.folder / "bundles").glob("*.toml"))]

    def assign(self, run_id: str, key: str, admits: Admits) -> tuple[str, Assignment, Assignment | None]:
        """Returns the recorded assignments.

        An id that was not recorded may be new at each start, so it stands for the next one that was.
        """
        if pin := self._pin_for(run_id):
            return pin.run_id, self._resumed(pin), None
        if not self._requests:
            raise PlaybackError(f"No rollout of {self._log.workflow} served the run {self._played_id!r}.")
        asked = self._runs[run_id].labels.get(TWIN_LABEL, run_id) if run_id in self._runs else run_id
        recorded = self._requests.get(asked) or next(self._in_turn)
        assignment, *others = sorted(recorded, key=lambda each: (each.role == "shadow", each.role == "stable"))
        for other in others:
            if other.role == "stable":  # Kept for the handover, which another process may come to.
                pinned(self._tool_context, self.pin_with(twin_id(run_id, "read_only"), other))
        return (
            run_id,
            self.pin(run_id, assignment) or assignment,
            next((each for each in others if each.role == "shadow"), None),
        )

    def successor(self, earlier_id: str) -> Assignment:
        kept = pin_of(self._tool_context, twin_id(earlier_id, "read_only"))
        if kept is None:
            raise PlaybackError(f"The run {earlier_id!r} hands its work over, and the recorded one did not.")
        assignment = self._resumed(kept)
        return self.pin(twin_id(earlier_id, "stable"), assignment) or assignment

    def bundle(self, version: str) -> Bundle:
        """Returns the recorded bundle.

        An imported run comes without its control log, and then the workflow's folder stands in.
        """
        run = next((each for each in self._runs.values() if _version_in(each.labels) == version), self._recorded(""))
        if version in run.bundles:
            return Bundle.model_validate(run.bundles[version])
        if same := [each for each in self.releases() if each.version == version]:
            return same[0]
        try:
            bundle = Bundle.named(self._manifest(), name := run.labels["bundle"])
        except FileError as error:
            raise PlaybackError(
                f"The bundle of {run.run_id!r} is not in the played ledger, so give Rollout its folder. {error}"
            ) from None
        if bundle.version != version:
            logger.warning("The run had the bundle %s at %s. Its file is at %s.", name, version, bundle.version)
        return bundle
