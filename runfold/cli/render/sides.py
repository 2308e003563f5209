"""Shows the stable bundle's figures beside the candidate's."""

from typing import TYPE_CHECKING, Final

from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, table
from runfold.cli.output.phrases import listed

if TYPE_CHECKING:
    from runfold.projections.views.sides import Side
    from runfold.rollout.stages.traffic import Sides

_COLUMNS: Final = (Column("STABLE", numeric=True), Column("CANDIDATE", numeric=True), Column("FIGURE"))
_SOURCES: Final = {
    "model": "a model's judgement",
    "scripted": "a scripted judgement",
    "function": "a judge's function",
    "application": "users' feedback",
    "operator": "operators",
}


def print_sides(sides: "Sides") -> None:
    step, until = sides.step.candidate, phrases.timestamp(sides.step.until) if sides.step.until else "now"
    terminal.say()
    terminal.say((f"{step.version} at {step.stage}, from {phrases.timestamp(sides.since)} to {until}", "bold"))
    groups = zip(_figures(sides.stable), _figures(sides.candidate), strict=True)
    table(_COLUMNS, ([old.get(name, ""), new.get(name, ""), name] for old, new in groups for name in old | new))


def _figures(side: "Side") -> list[dict[str, str]]:
    """Returns groups of figures by name, so that one that only the candidate has stays with its kind."""
    outcomes, scores = {"runs": f"{side.runs:,}"}, dict[str, str]()
    for each in side.outcomes:
        name = listed(each.state, each.reason, each.moved and f"after moving to stable ({each.moved})")
        outcomes[name] = _share(each.runs, side.runs)
    for score in side.scores:
        name = f"{score.name} ({listed(_SOURCES.get(score.source, score.source), score.judge)})"
        runs = phrases.count(score.runs, "run")
        scores |= {f"{name}, mean": f"{score.mean:.3g} ({runs})"} if score.mean is not None else {}
        scores |= {f"{name}, true": f"{score.share:.1%} ({runs})"} if score.share is not None else {}
        scores |= {f"{name}, {value}": _share(some, score.runs) for value, some in score.categories.items()}
    bad = {f"calls that ended badly, {cause}": _share(calls, side.calls) for cause, calls in side.bad_calls.items()}
    usd, unpriced = side.usd_per_run, side.unpriced_calls
    spent = {"cost for each run": phrases.summed_cost(usd, unpriced) if usd is not None or unpriced else ""}
    for name, latency in (("time of a call", side.call_latency), ("model time in a run", side.run_latency)):
        spent[f"{name}, median"] = f"{latency.p50_ms:,.0f} ms" if latency else ""
        spent[f"{name}, p95"] = f"{latency.p95_ms:,.0f} ms" if latency else ""
    return [outcomes, bad, scores, spent]


def _share(some: int, of: int) -> str:
    return f"{some:,} ({some / of:.1%})"
