"""The threads that have a candidate's runs judged, and that roll it back when it breaks its bar or a hard gate.

Leases spare the processes from all doing the same. Nothing rests on them: the control log lets one rollback hold.
"""

import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from runfold.projections.store.notifications import KEPT_DAYS, ROLLED_BACK, Notification, queue
from runfold.projections.times import to_micros
from runfold.rollout.judges import Judges
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import WORKING, is_shadow, twin_of
from runfold.rollout.stages.rollback import Rollback, mirror
from runfold.rollout.stages.state import WITH_TRAFFIC, Candidate, RolloutError, RolloutEvent, TrafficCriteria
from runfold.rollout.stages.stopping import stop_for
from runfold.rollout.stages.traffic import behind_since, judged_runs
from runfold.rollout.targets import Clients
from runfold.runtime.runtime import LedgerClosedError
from runfold.schemas import RunfoldError
from runfold.util.config_files import FileError
from runfold.util.process import start_daemon, turns
from runfold.workflows.guard import RemoteTool, contracts_of
from runfold.workflows.invocation import in_thread
from runfold.workflows.leases import ChoreLease

logger: Final = logging.getLogger("runfold")

LOOK_EVERY_S: float = 1.0
RETRY_S: float = 15.0
MOST_LAG_S: float = 30.0
"""How long a stop waits for a worker, which may be yet to fold what excuses the candidate."""
_JUDGED_AT_ONCE: Final = 4
_BATCH: Final = 100


def is_watched(rollout_log: RolloutLog, chore: str = "watch") -> bool:
    return ChoreLease(rollout_log.runtime.tool_context, rollout_log.scope(chore)).is_taken()


def watch_warnings(rollout_log: RolloutLog, bar: TrafficCriteria) -> list[str]:
    if not is_watched(rollout_log):
        return ["No watcher is alive, so nothing is judged or rolled back. See: runfold rollout watch"]
    if (judges := [each.name for each in bar.scores if each.judge]) and not is_watched(rollout_log, "judge"):
        return [f"No watcher can run {', '.join(judges)}, so runs stay pending. To see why: runfold rollout watch"]
    return []


def load_judges(rollout_log: RolloutLog, manifest: Manifest, clients: Clients, bar: TrafficCriteria) -> Judges:
    """Returns the manifest's judges, or raises unless they can work and those of the bar are among them."""
    if lacking := [each.name for each in bar.scores if each.judge and each.name not in manifest.judges]:
        raise RolloutError(f"The manifest lacks the judge {lacking[0]}, which is in the bar. Restore it, or roll back.")
    (judges := Judges(rollout_log.ledger, manifest, clients, scripted=rollout_log.scripted)).check()
    return judges


class Watcher:
    """Making one does no I/O."""

    def __init__(self, rollout_log: RolloutLog, manifest: Callable[[], Manifest], clients: Clients, *, is_on: bool):
        self._log, self._manifest, self._clients = rollout_log, manifest, clients
        self._runtime = runtime = rollout_log.runtime
        self._is_on = is_on and runtime.tool_context.is_shared and not runtime.recorder.playback
        self._tools, self._finish_at = dict[str, Callable[..., Any]](), dict[tuple[str, int], float]()
        self.disown()

    def disown(self) -> None:
        """Forgets the threads and the leases, as a forked child must."""
        self._started, self._closing = threading.Lock(), threading.Event()
        self._threads, self._leases = list[threading.Thread | None](), dict[str, ChoreLease]()
        self._loaded, self._judge_at = dict[TrafficCriteria, tuple[Manifest, Judges]](), dict[tuple[str, int], float]()
        self._suspected_at: float | None = None
        self._mistake = ""

    def start(self, tools: Iterable[Callable[..., Any]] = ()) -> bool:
        """Starts the threads unless they run, and returns whether it is on. A rollback reconciles with the tools."""
        for other in self._runtime.subscriptions.copy() if self._is_on and not self._started.locked() else ():
            if isinstance(other, Watcher) and other._log.scope("") == self._log.scope(""):
                return other.start(tools)  # An application may make a Rollout for each request.
        for tool in tools:  # A remote tool would ask its server for the contract.
            self._tools[tool.__name__ if isinstance(tool, RemoteTool) else next(iter(contracts_of([tool])))] = tool
        if self._is_on and self._started.acquire(blocking=False):
            self._runtime.subscriptions.add(self)
            for turn in (self._watch, self.judge, self._finish):
                self._threads.append(start_daemon("runfold-rollout", functools.partial(self._repeat, turn)))
        return self._is_on

    def close(self) -> None:
        self._closing.set()
        for thread in filter(None, self._threads):
            thread.join(0.5)  # A judge or a tool may hang.
        for lease in list(self._leases.values()):
            with contextlib.suppress(RunfoldError):
                lease.release()

    def _repeat(self, turn: Callable[[], object]) -> None:
        trouble = None
        for _ in turns(lambda: self._closing, LOOK_EVERY_S):
            try:
                turn()
                trouble = None
            except Exception as error:
                if self._closing.wait(3 * LOOK_EVERY_S) or isinstance(error, LedgerClosedError):
                    return
                if trouble != (trouble := str(error)):
                    said, is_ours = "The watcher of %s will try again. %s", isinstance(error, RunfoldError)
                    logger.warning(said, self._log.workflow, error, exc_info=not is_ours)

    def _holds(self, chore: str) -> bool:
        return self._leases.setdefault(chore, ChoreLease(self._runtime.tool_context, self._log.scope(chore))).take()

    def _candidate(self) -> Candidate | None:
        candidate = self._log.current(within=5).candidate
        return candidate if candidate and candidate.stage in WITH_TRAFFIC else None

    def _watch(self) -> None:
        """Waits for a second look, as what excuses the candidate can end later, or lie in a partition that lags."""
        since, self._suspected_at = self._suspected_at, None
        if self._candidate() and self._holds("watch") and stop_for(self._log, self._log.cached()):
            self._suspected_at = since or time.monotonic()
            if since and (time.monotonic() - since > MOST_LAG_S or not behind_since(self._runtime, since)):
                self.look()

    def look(self) -> RolloutEvent | None:
        """Rolls the candidate back if the ledger shows that it must be, and returns the event if it was this call's."""
        if (stop := stop_for(self._log, state := self._log.current())) is None:
            return None
        evidence, version = {"stop": stop.model_dump(exclude_none=True)}, state.the_candidate.version
        with contextlib.suppress(RolloutError):  # Somebody acted first.
            if stop.rule == "unjudged":  # Nothing is known against the candidate, so it keeps its stage.
                event = self._log.append(self._log.change(state, "flag_off"), "runfold", str(stop))
                logger.warning("The flag of %s is turned off. %s", event.workflow, stop)
                return event
            change = self._log.change(state, "roll_back", version=version, evidence=evidence)
            event = self._log.append(change, "runfold", str(stop))
            logger.warning("The bundle %s of %s is rolled back. %s", state.name_of(version), event.workflow, stop)
            self._announce(event)
            return event
        return None

    def _announce(self, event: RolloutEvent) -> None:
        mirror(self._log, event.version or "")
        data = {"workflow": event.workflow, "bundle": self._log.cached().name_of(event.version)}
        more = {"cause": event.reason, "scripted": str(event.scripted).lower()}
        news = Notification(ROLLED_BACK, (event.id,), None, {**data, **more}, to_micros(event.at))
        with self._runtime.database.transaction(writes=True) as db:
            queue(self._runtime.database, db, news)

    def _finish(self) -> None:
        """Sees the automatic rollbacks through, whoever began them. Processes with other tools each have a turn."""
        state, tools = self._log.current(within=5), self._tools.copy()
        acts = (each for each in state.history if "stop" in each.evidence or each.act == "revive")
        for event in {each.version: each for each in acts if not each.void}.values():
            is_recent = datetime.now(UTC) - event.at < timedelta(days=KEPT_DAYS)
            is_due = self._finish_at.get(key := (event.id, len(tools)), 0) <= time.monotonic()
            if "stop" in event.evidence and is_recent and is_due and self._holds(chore := f"finish {sorted(tools)}"):
                self._finish_at[key] = time.monotonic() + RETRY_S
                self._announce(event)
                if not Rollback(self._log, event, tools.values()).finish().remaining:
                    self._finish_at[key] = math.inf
                    self._leases[chore].release()

    def _judges_for(self, candidate: Candidate | None) -> tuple[Manifest, Judges] | None:
        """Follows edits of the folder. It logs one that breaks something, and the judges from before it go on."""
        loaded = self._loaded.get(bar := candidate.bar if candidate else TrafficCriteria())
        is_needed, said, self._mistake = not loaded and any(each.judge for each in bar.scores), self._mistake, ""
        try:
            manifest = self._manifest()
            if candidate and (is_needed or manifest.judges != (loaded[0].judges if loaded else {})):
                loaded = manifest, load_judges(self._log, manifest, self._clients, bar)
                self._loaded, self._judge_at = {bar: loaded}, {}
        except RunfoldError as error:
            has_no_folder = isinstance(error, FileError) and not error.path.exists()
            self._mistake = str(error) if is_needed or not has_no_folder else ""
        if self._mistake not in ("", said):
            logger.warning("The watcher of %s cannot use its folder. %s", self._log.workflow, self._mistake)
        return loaded

    def judge(self) -> int:
        """Has the manifest's judges score the latest runs that they have not, and returns how many it tried."""
        loaded = self._judges_for(candidate := self._candidate())
        if not (candidate and loaded and self._holds("judge")):
            return 0
        self._runtime.refresh()
        (manifest, judges), ever = loaded, self._log.cached().history[0].at
        runs = [each.run for each in judged_runs(self._log, candidate, ever) if each.is_to_be_scored]
        ended = {(run.run_id, run.call_count): run for run in runs if run.state not in WORKING}
        self._judge_at = due_at = {key: self._judge_at.get(key, 0) for key in ended}
        waiting = reversed(due := [key for key in ended if due_at[key] <= time.monotonic()][:_BATCH])

        def score() -> None:
            while not self._closing.is_set() and (key := next(waiting, None)):
                due_at[key] = time.monotonic() + RETRY_S
                able = [each for each in manifest.judges.values() if is_shadow(ended[key]) or not each.pair]
                judgements = [judges.score(each, key[0], twin_of(ended[key])) for each in able]
                if all(each.is_final for each in judgements):
                    due_at[key] = math.inf

        workers = [in_thread(score) for _ in due[:_JUDGED_AT_ONCE]]
        while concurrent.futures.wait(workers, LOOK_EVERY_S).not_done and not self._closing.is_set():
            self._holds("judge")  # A judge may be slower than the lease.
        for each in workers:
            each.result()
        return len(due)
