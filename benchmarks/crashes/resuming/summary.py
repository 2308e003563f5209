"""Prints what the trials with resuming processes met, and what came of them."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.crashes.resuming.audit import Counts, Records, audit
from benchmarks.crashes.resuming.journal import Act, Note, Role
from benchmarks.crashes.resuming.model import Says
from benchmarks.crashes.resuming.plans import Case

_FAILURES_SHOWN = 10


def report(trials: list[Records]) -> bool:
    """Prints the report, and returns whether all is well."""
    notes = [note for trial in trials for note in _own_notes(trial)]
    _table("killed", Counter(f"{note.role}: {note.detail}" for note in notes if note.act == Act.KILLED))
    causes = (note.detail.split(", ") for note in notes if (note.role, note.act) == (Role.HANDLER, Act.BEGAN))
    _table("handler called for", Counter(cause for each in causes for cause in set(each)))
    _table("raised", Counter(f"{n.role}: {n.detail.partition(':')[0]}" for n in notes if n.act == Act.RAISED))
    _table("trials that met", Counter(name for trial in trials for name in _met(trial)))
    print(f"\n  {'case':<45}{'trials':>7}{'ended':>7}")
    for case in Case:
        ends = [trial.outcome.has_ended for trial in trials if trial.outcome.plan.case == case]
        print(f"  {case:<45}{len(ends):>7}{sum(ends):>7}")

    counts = [audit(trial) for trial in trials]
    failures = [(trial, each) for trial, each in zip(trials, counts, strict=True) if any(each) or trial.outcome.error]
    print()
    for trial, each in failures[:_FAILURES_SHOWN]:
        _print_failure(trial, each)
    planned = sum(len(trial.outcome.plan.handler_kills) + bool(trial.outcome.plan.writer_kill) for trial in trials)
    kills = [note for note in notes if note.act == Act.KILLED]
    struck = sum(note.role in (Role.WRITER, Role.HANDLER) for note in kills)
    print(f"  kills: {len(kills)}, with {struck} of the {planned} that were planned at a point of an entry")
    print(f"  handlers that died with another run's process: {sum(map(_bystanders, trials))}")
    print(f"  answers that were cut off, and asked for again: {sum(map(_lost_answers, trials))}")
    for place, name in enumerate(Counts._fields):
        print(f"  {name.replace('_', ' ')}: {sum(each[place] for each in counts)}")
    if struck * 2 < planned:
        print("  FAILED Most of the planned kills did not strike.")
    return not failures and struck * 2 >= planned


def _table(title: str, counted: Counter[str]) -> None:
    print(f"\n  {title}")
    for name in sorted(counted):
        print(f"    {name.replace('_', ' '):<43}{counted[name]:>7}")


def _own_notes(trial: Records) -> list[Note]:
    return [note for note in trial.notes if note.order == trial.outcome.plan.order]


def _bystanders(trial: Records) -> int:
    last = {note.caller: note.act for note in _own_notes(trial) if note.role == Role.HANDLER and note.caller}
    return sum(act not in (Act.ENDED, Act.RAISED, Act.KILLED) for act in last.values())


def _lost_answers(trial: Records) -> int:
    answers = (each for each in trial.said if each.says in (Says.PAID, Says.REFUSED))
    return sum(each.mark not in "".join(trial.replies) for each in answers)


def _met(trial: Records) -> Iterator[str]:
    plan, notes = trial.outcome.plan, _own_notes(trial)
    acts = {(note.role, note.act) for note in notes}
    met = {
        str(plan.api): True,
        "streamed replies": plan.streams,
        "background jobs": plan.background,
        "a kill": any(act == Act.KILLED for _, act in acts),
        "a freeze": (Role.HANDLER, Act.FROZEN) in acts,
        "a freeze, until another took over": any(note.act == Act.THAWED and note.detail for note in notes),
        "both resuming processes down": (Role.HARNESS, Act.KILLED) in acts,
        "any news, before the decision": plan.news_before and (Role.CUSTOMER, Act.ENDED) in acts,
        "any news, during the handler": bool(plan.news_at) and (Role.CUSTOMER, Act.ENDED) in acts,
        "a payment in the customer's turn": (Role.CUSTOMER, Act.PAYS) in acts,
    }
    return (name for name, is_met in met.items() if is_met)


def _print_failure(trial: Records, counts: Counts) -> None:
    """Prints the trial's faults, and all that happened in it."""
    outcome, notes = trial.outcome, _own_notes(trial)
    faults = [name.replace("_", " ") for name, count in counts._asdict().items() if count]
    print(f"  FAILED {', '.join(filter(None, [*faults, outcome.error]))}: {outcome.plan}")
    lines = [(note.at, f"{note.caller or note.role} ({note.pid}) {note.act} {note.detail}") for note in notes]
    lines += [
        (each.at, f"{each.caller} is told: {each.says}{', in the log' * (each.mark in ''.join(trial.replies))}")
        for each in trial.said
    ]
    for at, line in sorted(lines):
        print(f"    {at - min(lines)[0]:6.2f} {line}")
    print(f"    It reads {outcome.state} ({outcome.reason}), and was paid {len(trial.payments)} times.")
