"""Shows a rollout's status, history and events."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Final

from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, field, table
from runfold.cli.output.phrases import listed

if TYPE_CHECKING:
    from runfold.rollout import Rollout
    from runfold.rollout.stages.admin import BundleStatus, RolloutStatus
    from runfold.rollout.stages.rollback import RollbackReport
    from runfold.rollout.stages.state import RolloutEvent, ScoreBar, Stage
    from runfold.rollout.stages.traffic import ScoreCount

_SCRIPTED: Final = ("Scripted provider: this is a rehearsal, and says nothing of real providers.", "yellow")
_COLUMNS: Final = (Column("EVENT"), Column("AT", optional=True), Column("ACTOR"), Column("ACT"), Column("REASON"))
_MOST_FAULTS: Final = 10


def print_status(status: "RolloutStatus", as_json: bool) -> None:
    if as_json:
        terminal.print_json(status.model_dump(mode="json"))
        return
    _heading(f"Rollout of {status.workflow}", status.scripted)
    field("stable", _bundle(status.stable) or "none yet. See: runfold rollout adopt")
    field("previous", _bundle(status.previous))
    field("candidate", _bundle(status.candidate) or "none")
    for side in filter(None, (status.stable, status.candidate)):
        changes = " ".join(side.tool_changes)
        field("tools", changes and f"{side.name} serves as {side.serving}. {changes}")
    field("flag", "on" if status.flag else ("off: new runs get the stable bundle", "bold yellow"))
    for stopped in status.stopped:
        field("stopped", (_bundle(stopped), "red"))
    if status.stage:
        _print_stage(status, status.stage)
    else:
        field("warning", " ".join(status.objections))


def _print_stage(status: "RolloutStatus", stage: "Stage") -> None:
    field("stage", listed(stage, status.percent and f"{status.percent:g}% of keys"))
    if (traffic := status.traffic) and status.bar:
        counts = f"{len(traffic.sound):,} sound, {len(traffic.faults):,} with a fault, {traffic.pending:,} pending"
        counts += f", {len(traffic.carried):,} carried from earlier steps" if traffic.carried else ""
        counts += f", {traffic.idle:,} without a call to its model" if traffic.idle else ""
        counts += f", {len(traffic.excused):,} not its fault" if traffic.excused else ""
        bar = f"{status.bar.min_runs:,} must end, at most {status.bar.max_fault_percent:g}% with a fault"
        field("runs", f"{counts} ({bar})")
        for run_id, fault in itertools.islice(traffic.faults.items(), _MOST_FAULTS):
            field("fault", f"{run_id}: {fault}")
        for why, runs in Counter(traffic.excused.values()).most_common(_MOST_FAULTS):
            field("excused", f"{runs:,}: {why}")
        for warning in traffic.warnings:
            field("warning", (warning, "bold yellow"))
    counted = {each.name: each for each in traffic.scores} if traffic else {}
    for score in status.bar.scores if status.bar else ():
        field("score", _score(score, counted.get(score.name)))
    field("next", f"{stage.next}: {'not yet' if status.objections else 'ready'}")
    for objection in status.objections:
        field("", f"- {objection}")
    for unchecked in status.unchecked:
        field("unchecked", unchecked)


def print_history(events: Sequence["RolloutEvent"], as_json: bool) -> None:
    if as_json:
        terminal.print_json([each.model_dump(mode="json") for each in events])
    elif not events:
        terminal.note("This ledger has no such rollout. A rehearsal needs --scripted.")
    else:
        if events[0].scripted:
            terminal.say(_SCRIPTED)
        names = _names(events)
        table(_COLUMNS, ([e.id, phrases.timestamp(e.at), e.actor, _act(e, names), _why(e)] for e in events))


def print_event(rollout: "Rollout", event: "RolloutEvent", as_json: bool) -> None:
    if as_json:
        terminal.print_json(event.model_dump(mode="json"))
        return
    _heading(f"{event.workflow}: {_act(event, _names(rollout.history()))}", event.scripted)
    field("event", f"{event.id}, by {event.actor}")
    for name, value in event.evidence.items():
        said = listed(*(f"{key} {each}" for key, each in value.items())) if isinstance(value, dict) else str(value)
        field(name, phrases.clipped(said, 300))


def print_rollback(report: "RollbackReport", as_json: bool) -> None:
    if as_json:
        terminal.print_json(report.model_dump(mode="json"))
        return
    _heading(f"{report.bundle} is rolled back. New runs get {report.restored}.", report.scripted)
    field("cancelled", listed(*report.cancelled_runs, *report.cancelled_jobs) or "nothing was in flight")
    field("denied", listed(*report.denied_approvals))
    field("settled", listed(*(f"{name} is {state}" for name, state in report.settled_operations.items())))
    for each in report.remaining:
        field("remaining", (each, "bold yellow"))


def _score(bar: "ScoreBar", count: "ScoreCount | None") -> str:
    passing, most = " or ".join(bar.passing) or f"at least {bar.at_least:g}", bar.max_below_percent
    rule = listed(
        f"{passing} passes",
        "a run that fails has a fault" if most is None else f"at most {most:g}% may fail",
        bar.min_count and f"{bar.min_count:,} needed",
    )
    if count is None:
        return f"{bar.title}: not at this stage ({rule})"
    errors = (f"{runs:,} without a score ({cause})" for cause, runs in count.errors.items())
    return f"{bar.title}: {listed(f'{count.below:,} of {count.scored:,} fail', *errors)} ({rule})"


def _heading(text: str, scripted: bool) -> None:
    terminal.say((text, "bold"))
    if scripted:
        terminal.say(_SCRIPTED)


def _bundle(bundle: "BundleStatus | None") -> str:
    if bundle is None:
        return ""
    more = bundle.capabilities and f"with {listed(*bundle.capabilities, between=' and ')}"
    return listed(f"{bundle.name} ({bundle.version}) on {bundle.target}", more, bundle.stopped)


def _names(events: Sequence["RolloutEvent"]) -> dict[str | None, object]:
    return {each.version: each.bundle.get("name") for each in events if each.bundle}


def _act(event: "RolloutEvent", names: Mapping[str | None, object]) -> str:
    share = event.percent and f"{event.percent:g}%"
    words = event.act.replace("_", " "), names.get(event.version), event.stage and f"to {event.stage}"
    return listed(*words, event.capability, share, between=" ")


def _why(event: "RolloutEvent") -> str:
    return listed(event.void and f"VOID: {event.void}", event.reason, between=" ")
