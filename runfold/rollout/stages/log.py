"""Reads and appends one workflow's rollout events on the control log."""

import secrets
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from runfold.log.control import MAX_REASON_CHARS
from runfold.producers.privacy.redaction import redact
from runfold.projections.times import to_datetime
from runfold.rollout.bundles import Bundle
from runfold.rollout.stages.state import (
    RolloutAction,
    RolloutChange,
    RolloutError,
    RolloutEvent,
    RolloutState,
    VoidEventError,
    apply_event,
    fold_rollout,
)
from runfold.runtime.access import runtime_of
from runfold.schemas import Control, Draft, Kind
from runfold.schemas.names import checked_name
from runfold.util.config_files import digest
from runfold.workflows.authority.pins import ROLLOUT

if TYPE_CHECKING:
    from runfold.ledger import Ledger


class RolloutLog:
    """One rollout's events. A rehearsal on the scripted provider has its own, so it can never move real traffic."""

    def __init__(self, ledger: "Ledger", workflow: str, *, scripted: bool) -> None:
        self.ledger, self.workflow, self.scripted = ledger, workflow, scripted
        self._controls, self._prefix = runtime_of(ledger).controls, f"{digest([workflow, scripted])}/"
        self._events: dict[str, tuple[list[Control], list[RolloutEvent]]] = {}
        self._folded: tuple[list[RolloutEvent], RolloutState] = [], RolloutState()
        self._bundles: dict[tuple[str, str], Bundle] = {}

    def events(self, kind: str) -> list[RolloutEvent]:
        """Returns the rollout's events of a kind from memory, which a thread keeps about a second behind the log."""
        controls = [each for each in self._controls.in_order(kind) if each.name.startswith(self._prefix)]
        known, events = self._events.get(kind, ([], []))
        if controls != known:
            self._events[kind] = controls, (events := list(map(self._event_of, controls)))
        return events

    def has(self, kind: str, event_id: str) -> bool:
        return self._controls.get(kind, self._prefix + event_id) is not None

    def cached(self) -> RolloutState:
        """Returns the state from memory."""
        known, state = self._folded
        if (events := self.events(ROLLOUT)) is not known:
            self._folded = events, (state := fold_rollout(events))
        return state

    def current(self, *, within: float = 0) -> RolloutState:
        runtime_of(self.ledger).check_open()
        self._controls.sync(within=within)
        return self.cached()

    def bundle(self, state: RolloutState, version: str) -> Bundle:
        if (key := (version, state.name_of(version))) not in self._bundles:
            self._bundles[key] = Bundle.model_validate(state.bundles[version])
        return self._bundles[key]

    def scope(self, version: str) -> str:
        """Returns the scope of the pins of a bundle's runs, and of the block that stops their writes."""
        return f"bundle:{self._prefix}{version}"

    def change(self, seen: RolloutState, act: RolloutAction, **fields: Any) -> RolloutChange:
        """Returns a change to the state that was seen. Raises if the fold would void it."""
        change = RolloutChange(workflow=self.workflow, scripted=self.scripted, act=act, after=seen.revision, **fields)
        try:
            apply_event(seen, RolloutEvent(**dict(change), id="", actor="", at=datetime.now(UTC)))
        except VoidEventError as void:
            raise RolloutError("Nothing was changed.", str(void)) from None
        return change

    def append(self, change: RolloutChange, actor: str, reason: str) -> RolloutEvent:
        """Appends the change.

        It reads its own event back, with all before it, and so knows for good whether it held.
        """
        self.write(ROLLOUT, event_id := secrets.token_hex(6), change, actor, reason)
        event = next(each for each in self.cached().history if each.id == event_id)
        if event.void:
            raise RolloutError("Nothing was changed.", event.void, "Look at the rollout's status again.")
        return event

    def write(self, kind: str, event_id: str, change: RolloutChange, actor: str, reason: str) -> None:
        if not checked_name("reason", reason, limit=MAX_REASON_CHARS, may_be_empty=True).strip():
            raise RolloutError("Give a reason. It is recorded.")
        given = Draft(Kind.VERDICT, reason)
        if redactor := runtime_of(self.ledger).recorder.recorder_context.redactor:
            redact([given], redactor)
        value = change.model_dump_json(exclude_none=True)
        self._controls.set(kind, self._prefix + event_id, value, actor=actor, reason=given.text or None)

    def _event_of(self, control: Control) -> RolloutEvent:
        try:
            change = RolloutChange.model_validate_json(control.value or "")
        except ValidationError:  # It may be a kill, so it cannot be passed over.
            problem = f"Its event {control.name} is from a later version of runfold, or is damaged. Upgrade runfold."
            raise RolloutError(f"The rollout of {self.workflow} cannot be read.", problem) from None
        given = {"actor": control.actor, "reason": control.reason, "at": to_datetime(control.at)}
        return RolloutEvent.model_validate(dict(change) | given | {"id": control.name.partition("/")[2]})
