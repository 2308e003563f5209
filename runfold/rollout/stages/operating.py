"""The operator's side of a rollout."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Final

from runfold.projections.database import DatabaseError
from runfold.rollout.bundles import Bundle
from runfold.rollout.files import choices
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Capability
from runfold.rollout.stages.book import Book
from runfold.rollout.stages.events import WITH_TRAFFIC, Act, Bar, Event, RolloutError, Stage
from runfold.rollout.stages.fold import Candidate, State
from runfold.rollout.stages.recalling import Recall, Recaller
from runfold.rollout.stages.status import Status, status_of
from runfold.rollout.targets import Clients
from runfold.workflows.guard import contracts_of

if TYPE_CHECKING:
    from runfold.rollout.stages.proving import Proof

FIRST_PERCENT: Final = {Stage.SHADOW: 10.0, Stage.READ_ONLY: 5.0, Stage.CANARY: 5.0}
NARROW_PERCENT: Final = 25.0
"""The most that a canary may begin with."""

_BLOCK_CAUSE: Final = "its bundle was stopped"


class Operating:
    """Each act takes an `actor` and a `reason`, returns its event, and raises RolloutError if it changed nothing."""

    def __init__(self, book: Book, clients: Clients, manifest: Callable[[], Manifest]) -> None:
        self._book, self._clients, self._manifest = book, clients, manifest

    def adopt(self, bundle: str, *, actor: str, reason: str) -> Event:
        """Names the bundle that the workflow runs today. It is done once."""
        whole = _whole(Bundle.named(self._manifest(), bundle))
        return self._book.append(self._book.change(self._book.current(), Act.ADOPT, **whole), actor, reason)

    def start(self, bundle: str, *, actor: str, reason: str, min_runs: int = 20, max_fault_percent: float = 5) -> Event:
        """Makes a bundle the candidate, if its target shows parity. Each step with traffic must then meet this bar."""
        if not (1 <= min_runs <= 1000 and 0 <= max_fault_percent < 100):
            raise RolloutError("A step needs from 1 to 1,000 runs, and allows from 0 to under 100% of faults.")
        state, candidate = self._book.current(), Bundle.named(self._manifest(), bundle)
        bar = Bar(min_runs=min_runs, max_fault_percent=max_fault_percent)
        change = self._book.change(state, Act.START, stage=Stage.PARITY, bar=bar, **_whole(candidate))
        proof = self._new_proof(state, candidate)
        proof.of_layers()
        proof.of_parity([])
        return self._book.append(proof.attached_to(change, f"{bundle} cannot start."), actor, reason)

    def advance(self, to: Stage | str, *, actor: str, reason: str, percent: float | None = None) -> Event:
        """To the next stage, which is named so that a repeated command cannot go further."""
        if to not in list(Stage):
            raise RolloutError(f"There is no stage {to!r:.50}.", choices(to, Stage))
        state, stage = self._book.current(), Stage(to)
        candidate = _candidate(state)
        if stage not in FIRST_PERCENT and percent is not None:
            raise RolloutError(f"The {stage} stage takes no percent.")
        if stage in WITH_TRAFFIC:
            percent = _checked(FIRST_PERCENT.get(stage, candidate.percent) if percent is None else percent)
        if stage == Stage.CANARY and (percent or 0) > NARROW_PERCENT:
            raise RolloutError(f"A canary begins with at most {NARROW_PERCENT:g}%.", "Widen it later, with `share`.")
        return self._proven(state, Act.ADVANCE, actor, reason, f"advance to {stage}", stage=stage, percent=percent)

    def share(self, percent: float, *, actor: str, reason: str) -> Event:
        """Of keys that get the candidate. Widening a canary needs evidence, as an advance does."""
        state, percent = self._book.current(), _checked(percent)
        candidate = _candidate(state)
        if percent > candidate.percent and candidate.stage in (Stage.CANARY, Stage.CAPABILITIES):
            return self._proven(state, Act.SHARE, actor, reason, "be widened", percent=percent)
        change = self._book.change(state, Act.SHARE, version=candidate.version, percent=percent)
        return self._book.append(change, actor, reason)

    def enable(self, capability: Capability | str, *, actor: str, reason: str) -> Event:
        """One provider-specific capability. The next step needs runs that had it."""
        state, name = self._book.current(), _capability(capability)
        if name in self._book.bundle(state, _candidate(state).version).capabilities:
            raise RolloutError(f"The bundle uses {name} in every request already.")
        return self._proven(state, Act.ENABLE, actor, reason, f"be given {name}", capability=name)

    def disable(self, capability: Capability | str, *, actor: str, reason: str) -> Event:
        state, name = self._book.current(), _capability(capability)
        change = self._book.change(state, Act.DISABLE, version=_candidate(state).version, capability=name)
        return self._book.append(change, actor, reason)

    def flag(self, on: bool, *, actor: str, reason: str) -> Event:
        """While it is off, every new run gets the stable bundle and no shadow. Runs in flight go on."""
        state = self._book.current()
        _require_adopted(state, self._book)
        return self._book.append(self._book.change(state, Act.FLAG_ON if on else Act.FLAG_OFF), actor, reason)

    def kill(self, bundle: str, *, actor: str, reason: str) -> Event:
        """No run begins or resumes on the bundle, and those in flight start no further write."""
        return self._mirrored(self._switch(Act.KILL, bundle, actor, reason))

    def revive(self, bundle: str, *, actor: str, reason: str) -> Event:
        """Undoes a kill. A bundle that was rolled back may then `start` again."""
        state = self._book.current()
        if (version := self._version(state, bundle)) not in state.stopped:
            self._mirror(version)  # An earlier revival may have died before it lifted the block.
        return self._mirrored(self._switch(Act.REVIVE, bundle, actor, reason))

    def roll_back(self, bundle: str, *, actor: str, reason: str, tools: Iterable[Callable[..., Any]] = ()) -> Recall:
        """Restores the bundle before this one, and ends this one's runs. Repeat it until nothing is `remaining`.

        Writes in doubt are reconciled with `tools`. None is sent, and none is undone.
        """
        contracts_of(tools := tuple(tools))
        version = self._switch(Act.ROLL_BACK, bundle, actor, reason).version or ""
        book, state = self._book, self._book.remembered()
        restored = state.name_of(state.releases[-1].version)
        report = Recall(bundle=state.name_of(version), version=version, restored=restored, scripted=book.scripted)
        if state.releases[-1].version in state.stopped:
            report.remaining.append(f"{restored} is killed, so no run starts on it. Revive it, or roll it back too.")
        if not book.ledger._core.office.is_shared:
            report.remaining.append("Its runs are in PostgreSQL. Set RUNFOLD_DATABASE_URL, and roll back again.")
            return report
        return Recaller(book.ledger, book.scope(version), tools, actor, reason).recall(report)

    def history(self) -> list[Event]:
        """In the order of the log, with those that were void."""
        return list(self._book.current().history)

    def status(self) -> Status:
        """With all that stands in the way of the next stage."""
        state = self._book.current()
        status, objections = status_of(self._book, state), list[str]()
        if (candidate := state.candidate) is None:
            return status
        try:
            self._book.change(state, Act.ADVANCE, version=candidate.version, stage=candidate.stage.next)
        except RolloutError as error:
            objections += error.reasons
        proof = self._proof(state, candidate.capabilities)
        return status.model_copy(update={"traffic": proof.traffic, "objections": objections + proof.objections})

    def _new_proof(self, state: State, bundle: Bundle) -> "Proof":
        from runfold.rollout.stages.proving import Proof  # An application needs none of the probes and evaluations.

        return Proof(self._book, self._manifest(), self._clients, state, bundle)

    def _proof(self, state: State, capabilities: Iterable[str]) -> "Proof":
        candidate = _candidate(state)
        proof = self._new_proof(state, self._book.bundle(state, candidate.version))
        proof.of_projections()
        proof.of_parity(list(capabilities))
        proof.of_verdict()
        if candidate.stage in WITH_TRAFFIC:
            proof.of_traffic(candidate)
        return proof

    def _proven(self, state: State, act: Act, actor: str, reason: str, aim: str, **fields: Any) -> Event:
        candidate = _candidate(state)
        change = self._book.change(state, act, version=candidate.version, **fields)
        proof = self._proof(state, [*candidate.capabilities, *filter(None, [change.capability])])
        refusal = f"{state.name_of(candidate.version)} cannot {aim}."
        return self._book.append(proof.attached_to(change, refusal), actor, reason)

    def _switch(self, act: Act, bundle: str, actor: str, reason: str) -> Event:
        state = self._book.current()
        version = self._version(state, bundle)
        event = self._book.append(self._book.change(state, act, version=version), actor, reason)
        try:
            self._mirror(version)
        except DatabaseError as error:
            raise _unmirrored(event, f"Repeat it later. {error}") from None
        return event

    def _mirrored(self, event: Event) -> Event:
        if not self._book.ledger._core.office.is_shared:
            raise _unmirrored(event, "Set RUNFOLD_DATABASE_URL, and repeat it.")
        return event

    def _mirror(self, version: str) -> None:
        """The block stops writes at once, where the log takes a second. Whoever changes it last has read the log's
        last word, so rivals cannot leave the two apart."""
        office, mirrored = self._book.ledger._core.office, None
        while office.is_shared and mirrored != (is_stopped := version in self._book.current().stopped):
            (office.authority.block if is_stopped else office.authority.unblock)(
                self._book.scope(version), _BLOCK_CAUSE
            )
            mirrored = is_stopped

    def _version(self, state: State, bundle: str) -> str:
        """From the log alone. No guess is made between two of one name: a repeated rollback would hit the other."""
        _require_adopted(state, self._book)
        versions = [each for each in state.bundles if bundle in (each, state.name_of(each))]
        if not versions:
            known = dict.fromkeys(map(state.name_of, state.bundles))
            raise RolloutError(f"The rollout has no bundle {bundle!r:.60}.", choices(bundle, known))
        if len(versions) > 1:
            roles = {each.version: " (stable)" for each in state.releases[-1:]}
            roles |= {state.candidate.version: " (candidate)"} if state.candidate else {}
            listed = ", ".join(each + roles.get(each, "") for each in versions)
            raise RolloutError(f"Several bundles are named {bundle}.", f"Give a version: {listed}.")
        return versions[0]


def _unmirrored(event: Event, remedy: str) -> DatabaseError:
    """A run that is entered by its id, and not through a Rollout, goes by the database alone."""
    return DatabaseError(f"The log has the {event.act}, and every Rollout follows it. The database lacks it. {remedy}")


def _whole(bundle: Bundle) -> dict[str, Any]:
    return {"version": bundle.version, "bundle": bundle.model_dump(mode="json")}


def _require_adopted(state: State, book: Book) -> None:
    if state.stable is None:
        kind = "scripted rollout" if book.scripted else "rollout"
        raise RolloutError(f"This ledger has no {kind} of {book.workflow!r}.", "See: runfold rollout adopt")


def _candidate(state: State) -> Candidate:
    if state.candidate is None:
        raise RolloutError("There is no candidate.", "See: runfold rollout start")
    return state.candidate


def _checked(percent: float) -> float:
    if not 0 < percent <= 100:
        raise RolloutError(f"A share is above 0 and at most 100 percent, not {percent:g}.", "For none, use the flag.")
    return percent


def _capability(name: str) -> str:
    if name not in list(Capability):
        raise RolloutError(f"There is no capability {name!r:.50}.", choices(name, Capability))
    return str(name)
