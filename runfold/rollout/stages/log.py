"""Reads and appends one workflow's rollout events on the control log."""

import functools
import secrets
from typing import Any

from pydantic import ValidationError

from runfold.ledger import Ledger
from runfold.log.control import MAX_REASON_CHARS
from runfold.producers.privacy.redaction import redacted_reason
from runfold.projections.times import to_datetime
from runfold.rollout.bundles import Bundle
from runfold.rollout.stages.state import RolloutAction, RolloutError, RolloutEvent, RolloutState, evolve, require
from runfold.runtime.access import runtime_of
from runfold.schemas import Control
from runfold.schemas.names import checked_name
from runfold.util.config_files import digest
from runfold.workflows.authority.pins import ROLLOUT


class RolloutLog:
    """One rollout's events. A rehearsal on the scripted provider has its own, so it can never move real traffic."""

    def __init__(self, ledger: Ledger, workflow: str, *, scripted: bool) -> None:
        self.ledger, self.runtime, self.workflow, self.scripted = ledger, runtime_of(ledger), workflow, scripted
        self._prefix, self._bundles = f"{digest([workflow, scripted])}/", dict[tuple[str, str], Bundle]()
        self._events: dict[str, tuple[list[Control], list[RolloutEvent]]] = {}
        self._folded: tuple[list[RolloutEvent], RolloutState] = [], RolloutState()

    def events(self, kind: str) -> list[RolloutEvent]:
        """Returns the rollout's events of a kind from memory, which a thread keeps about a second behind the log."""
        controls = [each for each in self.runtime.controls.in_order(kind) if each.name.startswith(self._prefix)]
        known, events = self._events.get(kind, ([], []))
        if controls != known:
            self._events[kind] = controls, (events := list(map(self._event_of, controls)))
        return events

    def cached(self) -> RolloutState:
        known, state = self._folded
        if (events := self.events(ROLLOUT)) is not known:
            self._folded = events, (state := functools.reduce(evolve, events, RolloutState()))
        return state

    def current(self, *, within: float = 0) -> RolloutState:
        self.runtime.check_open()
        self.runtime.controls.sync(within=within)
        return self.cached()

    def bundle(self, state: RolloutState, version: str) -> Bundle:
        if (key := (version, state.name_of(version))) not in self._bundles:
            self._bundles[key] = Bundle.model_validate(state.bundles[version])
        return self._bundles[key]

    def scope(self, version: str) -> str:
        """Returns the scope of the pins of a bundle's runs, and of the block that stops their writes."""
        return f"bundle:{self._prefix}{version}"

    def change(self, seen: RolloutState, act: RolloutAction, **fields: Any) -> RolloutEvent:
        """Returns a change to the state that was seen. Raises if the fold would void it."""
        change = RolloutEvent(workflow=self.workflow, scripted=self.scripted, act=act, after=seen.revision, **fields)
        if void := evolve(seen, change).history[-1].void:
            raise RolloutError("Nothing was changed.", void)
        return change

    def append(self, change: RolloutEvent, actor: str, reason: str, kind: str = ROLLOUT, id: str = "") -> RolloutEvent:
        """Appends the change. It reads its own event back, with all before it, and so knows for good if it held."""
        is_given = checked_name("reason", reason, limit=MAX_REASON_CHARS, may_be_empty=True).strip()
        require(is_given, "Give a reason. It is recorded.")
        kept, id = redacted_reason(reason, self.runtime.redactor), id or secrets.token_hex(6)
        value = change.model_dump_json(exclude={"id", "actor", "at"}, exclude_none=True)
        self.runtime.controls.set(kind, self._prefix + id, value, actor=actor, reason=kept)
        event = next(e for e in (self.cached().history if kind == ROLLOUT else self.events(kind)) if e.id == id)
        require(not event.void, "Nothing was changed.", event.void or "", "Look at the rollout's status again.")
        return event

    def _event_of(self, control: Control) -> RolloutEvent:
        given = {"actor": control.actor, "reason": control.reason, "at": to_datetime(control.at)}
        try:
            event = RolloutEvent.model_validate_json(control.value or "")
        except ValidationError:  # It may be a kill, so it cannot be passed over.
            problem = f"Its event {control.name} is from a later version of runfold, or is damaged. Upgrade runfold."
            raise RolloutError(f"The rollout of {self.workflow} cannot be read.", problem) from None
        return event.model_copy(update=given | {"id": control.name.removeprefix(self._prefix), "void": None})
