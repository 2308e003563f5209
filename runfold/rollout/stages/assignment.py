"""Chooses the bundle that a run gets. The choice is pure, and a pin in the database makes it last."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Callable
from typing import Any, Final, Literal, Self, cast, get_args

from runfold.log.records import LogError
from runfold.producers.recording.clock import current_clock
from runfold.producers.tap.playback import PlaybackError, PlaybackTransport
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import View
from runfold.projections.views.sides import is_among
from runfold.rollout.bundles import Bundle
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.drift import ORIGIN_LABEL, Drift, Tools
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import BundleStoppedError, RolloutError, RolloutState, Stage
from runfold.schemas.names import TWIN_LABEL
from runfold.util.config_files import FileError, digest
from runfold.workflows.authority.pins import MOVED_LABEL, ROLE_LABEL, Pin, is_blocked, pin_of, pinned, twin_id

RunRole = Literal["stable", "shadow", "read_only", "canary"]
MoveCause = Literal["write", "failure", "unsupported", "stopped"]

STEP_LABEL: Final = "rollout.step"
FAULT_LABEL: Final = "rollout.fault"
ATTACHED_LABEL: Final = "rollout.attached"
CONTROL_AGE_S: Final = 5.0

_MOVED_TO_LABEL: Final = "rollout.moved_to"
_CAPABILITIES_LABEL: Final = "rollout.capabilities"
_CONTROL_WAIT_S: Final = 0.25
_ROLES: Final[dict[str, RunRole]] = {role: role for role in get_args(RunRole)} | {Stage.CAPABILITIES: "canary"}
"""By stage."""

logger: Final = logging.getLogger("runfold")


class ForeignRunError(RolloutError):
    """The run is pinned, and not by this rollout."""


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
    stopped_at: int | None = None

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    @property
    def is_read_only(self) -> bool:
        return self.role in ("shadow", "read_only")

    @property
    def labels(self) -> dict[str, str]:
        """A run that has moved keeps the labels of its first assignment, as evidence of that bundle."""
        if self.moved:
            return {MOVED_LABEL: self.moved, _MOVED_TO_LABEL: self.version}
        labels = {ROLE_LABEL: self.role, STEP_LABEL: self.step, _CAPABILITIES_LABEL: ",".join(self.capabilities)}
        labels[ATTACHED_LABEL] = self.attached and "true"
        return {name: value for name, value in labels.items() if value}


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


def _labelled(labels: dict[str, str]) -> Assignment:
    """Returns the assignment that a run began with."""
    named = {"version": labels.get(ORIGIN_LABEL) or labels["bundle.version"], "role": labels[ROLE_LABEL]}
    capabilities = labels.get(_CAPABILITIES_LABEL, "").replace(",", " ").split()
    return Assignment.model_validate(named | {"step": labels.get(STEP_LABEL), "capabilities": capabilities})


class Assigner:
    """Assigns runs to bundles from what it has read of the log, and pins them there, which waits for the database."""

    def __init__(self, rollout_log: RolloutLog) -> None:
        self.log, self.drift, self._runtime = rollout_log, Drift(rollout_log), rollout_log.runtime
        self._has_read = False

    def sync(self, within: float) -> bool:
        """Returns whether the control log could be read. Once it has been, an entry hardly waits for it."""
        timeout = (_CONTROL_WAIT_S if within else CONTROL_AGE_S) if self._has_read else None
        with contextlib.suppress(LogError):
            self._runtime.controls.sync(within=within, timeout=timeout, retries=False)
            self._has_read = True
            return True
        return False

    def bundle(self, version: str) -> Bundle:
        return self.log.bundle(self.log.cached(), version)

    def releases(self) -> list[Bundle]:
        """Returns the bundles that are or were stable. An application may still name one that was rolled back."""
        return list(map(self.bundle, self.log.cached().ever_stable))

    def release_for(self, model: object) -> Bundle | None:
        return next((each for each in self.releases() if is_among(str(model), each.target.model)), None)

    def candidate(self, run_id: str, key: str) -> Assignment | None:
        return candidate_assignment(self.log.cached(), key)

    def admits(self, held: Assignment, tools: Tools) -> bool:
        """Returns whether the bundle may serve with these tools. If not, that is recorded, and stable serves."""
        is_free = held.role == "stable" or self._runtime.recorder.playback is not None
        return is_free or self.drift.allows(self.drift.fit(self.bundle(held.version), tools))

    def stable(self, run_id: str) -> Assignment:
        if (stable := self.log.cached().stable) is None:
            raise RolloutError("The workflow has no stable bundle.", "Name today's with: runfold rollout adopt")
        return Assignment(version=stable.version, role="stable", capabilities=stable.capabilities)

    def stop_reason(self, run_id: str, held: Assignment) -> str | None:
        """Returns why the run may start no write on this bundle. It answers from memory."""
        try:
            state = self.log.cached()
        except RolloutError as error:
            return str(error)
        stop = state.stopped.get(held.version)
        return f"The bundle {state.name_of(held.version)} was {stop}." if stop else None

    def is_stopped(self, run_id: str, held: Assignment) -> bool:
        """Returns whether its bundle is stopped. The database may know that before this process has read the log."""
        with contextlib.suppress(DatabaseError):  # Without it no write is claimed either.
            if is_blocked(self._runtime.tool_context, self.log.scope(held.version)):
                return True
        return self.stop_reason(run_id, held) is not None

    def held(self, run_id: str) -> Assignment | None:
        """Returns the run's assignment. A restored database may lack its pin, which its labels then give back."""
        held = self.assignment_in(pin_of(self._runtime.tool_context, run_id))
        run = None if held else self._runtime.queries.summary(run_id)
        if run is None or run.labels.get(STEP_LABEL) not in self.log.cached().steps:
            return held
        held = _labelled(run.labels).but(attached=digest(run_id) if ATTACHED_LABEL in run.labels else None)
        cause = cast(MoveCause | None, held.attached and run.labels.get(MOVED_LABEL))
        return self.move(run_id, held, cause) if cause else self.pin(run_id, held) or held

    def assign(self, run_id: str, wanted: Assignment | None, attached: str | None = None) -> Assignment:
        """Pins a run to the wanted bundle, or else to the stable one. Returns the assignment that holds."""
        held = self.pin(run_id, wanted) if wanted and wanted.role != "shadow" else None
        return held or self._pin_stable(run_id, run_id, None, attached=attached)

    def move(self, run_id: str, held: Assignment, cause: MoveCause) -> Assignment:
        """Pins an attached run and its children to the stable bundle, unless another process has moved them first."""
        terms = {"attached": held.attached, "moved": held.moved or cause, "moved_from": held.version}
        stopped_at = current_clock().now() if cause == "stopped" else held.stopped_at
        return self._pin_stable(run_id, run_id, held, stopped_at=stopped_at, **terms)

    def successor(self, run_id: str) -> Assignment:
        """Pins the run that takes a read-only run's work over."""
        return self._pin_stable(run_id, twin_id(run_id, "stable"), None)

    def _pin_stable(self, run_id: str, pinned_id: str, replacing: Assignment | None, **terms: object) -> Assignment:
        for _ in range(2):
            if held := self.pin(pinned_id, wanted := self.stable(run_id).but(**terms), replacing):
                return held
            self.sync(0)  # A block can be ahead of what this process has read of the log.
        stop = self.stop_reason(run_id, wanted) or f"{self.bundle(wanted.version).name} is still blocked."
        raise BundleStoppedError(f"No run of {self.log.workflow} can start.", stop, "Roll it back, or revive it.")

    def pin(self, run_id: str, wanted: Assignment, replacing: Assignment | None = None) -> Assignment | None:
        """Pins the run, and returns the assignment that holds. Returns None if the bundle is stopped."""
        if self.stop_reason(run_id, wanted):
            return None
        earlier = self.pin_with(run_id, replacing) if replacing else None
        return self.assignment_in(pinned(self._runtime.tool_context, self.pin_with(run_id, wanted), earlier))

    def pin_with(self, run_id: str, assignment: Assignment) -> Pin:
        terms = assignment.model_dump_json(exclude_none=True)
        return Pin(run_id, self.log.scope(assignment.version), assignment.is_read_only, terms)

    def assignment_in(self, pin: Pin | None) -> Assignment | None:
        held = Assignment.model_validate_json(pin.terms) if pin and pin.terms else None
        if pin and (held is None or pin.scope != self.log.scope(held.version)):
            raise ForeignRunError(f"The run {pin.run_id!r} belongs to another rollout.", "Give this one another id.")
        if held and held.version not in self.log.cached().bundles:
            self.sync(0)  # Another process is ahead of this one.
        return held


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
        runs = map(_RecordedRun.model_validate, transport.served)
        self._runs = [run for run in runs if run.workflow == rollout_log.workflow]
        self._manifest, self._played_id = manifest, transport.run_id
        self._logged = {key: Bundle.model_validate(each) for run in self._runs for key, each in run.bundles.items()}
        self._requests: dict[str, list[_RecordedRun]] = {}
        """A run and its twin, the stable one first, by the id that the application gave."""
        for run in self._runs:
            twins = self._requests.setdefault(run.labels.get(TWIN_LABEL, run.run_id), [])
            twins.insert(0 if run.labels[ROLE_LABEL] == "stable" else 1, run)
        self._in_turn = itertools.cycle(list(self._requests.values()))

    def _recorded(self, run_id: str) -> list[_RecordedRun]:
        """An id that was not recorded may be new at each start, so it stands for the next one that was."""
        if not self._runs:
            raise PlaybackError(f"No rollout of {self.log.workflow} served the run {self._played_id!r}.")
        return self._requests.get(run_id) or self._requests.setdefault(run_id, next(self._in_turn))

    def candidate(self, run_id: str, key: str) -> Assignment | None:
        """An attached shadow is played in the real run's place, where the recording refuses its write."""
        run = self._recorded(run_id)[-1]
        is_attached_shadow = run.labels[ROLE_LABEL] == "shadow" and ATTACHED_LABEL in run.labels
        return _labelled(run.labels).but(role="canary") if is_attached_shadow else _labelled(run.labels)

    def stable(self, run_id: str) -> Assignment:
        """Returns the bundle that the run moved to, or else its own. A shadow that is played alone stays one."""
        run = self._recorded(run_id)[0]
        if ATTACHED_LABEL in run.labels:
            return Assignment(version=run.labels.get(_MOVED_TO_LABEL, _labelled(run.labels).version), role="stable")
        return _labelled(run.labels)

    def successor(self, run_id: str) -> Assignment:
        if self._recorded(run_id)[0].labels[ROLE_LABEL] != "stable":
            raise PlaybackError(f"The run {run_id!r} hands its work over, and the recorded one did not.")
        return super().successor(run_id)

    def stop_reason(self, run_id: str, held: Assignment) -> str | None:
        """Stops an attached run's bundle once the played run has got as far as the recorded one had."""
        for run in self._requests.get(run_id, ()):
            was_stopped = run.labels.get(MOVED_LABEL) in ("stopped", "unsupported")
            if was_stopped and held.version != run.labels.get(_MOVED_TO_LABEL, held.version):
                played = self.log.ledger.view(run_id)
                if (len(played.calls) + len(played.tools) if played else 0) >= (run.moved_after or 0):
                    return "The recorded run left its bundle here."
        return None

    def releases(self) -> list[Bundle]:
        """An imported run comes without its control log, and then the workflow's folder stands in."""
        if not any(ATTACHED_LABEL in run.labels for run in self._runs):
            return []
        if self._logged:
            return list(self._logged.values())
        manifest = self._manifest()
        return [Bundle.load(path, manifest) for path in sorted((manifest.folder / "bundles").glob("*.toml"))]

    def bundle(self, version: str) -> Bundle:
        if found := self._logged.get(version) or {each.version: each for each in self.releases()}.get(version):
            return found
        run = next((each for each in self._runs if _labelled(each.labels).version == version), self._runs[0])
        try:
            bundle = Bundle.named(self._manifest(), run.labels["bundle"])
        except FileError as error:
            lack = f"The bundle of {run.run_id!r} is not in the played ledger, so give Rollout its folder."
            raise PlaybackError(f"{lack} {error}") from None
        if bundle.version != version:
            logger.warning("The run had the bundle %s at %s. Its file is at %s.", bundle.name, version, bundle.version)
        return bundle
