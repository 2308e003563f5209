"""`runfold eval`."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runfold.cli import options
from runfold.cli.context import refuse_in_playback
from runfold.cli.output import terminal
from runfold.cli.render.evaluations import Folder, evaluation_json, print_evaluation, write_report

if TYPE_CHECKING:
    from runfold.rollout.evaluation.runner import Progress


def _a_number(value: float) -> float:
    if math.isnan(value):
        raise typer.BadParameter("It is not a number.")
    return value


def _rate_option(unit: str) -> Any:
    return typer.Option(metavar="[TARGET=]N", help=f"{unit} a minute, for that target or for each. Repeatable.")


def _by_target(option: str, given: list[str] | None, targets: Iterable[str]) -> dict[str, float]:
    found: dict[str, float] = {}
    for text in sorted(given or [], key=lambda each: "=" in each):
        name, _, number = text.rpartition("=")
        try:
            found |= dict.fromkeys([name] if name else targets, float(number))
        except ValueError:
            raise typer.BadParameter(f"Give N or TARGET=N, not {text!r:.80}.", param_hint=option) from None
    return found


def eval_(
    candidate: Annotated[str, typer.Option(metavar="BUNDLE", help="The bundle to judge.")],
    folder: Folder = Path(),
    baseline: Annotated[str | None, typer.Option(metavar="BUNDLE", help="The bundle that it would replace.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="Of each fixture on each bundle.")] = 1,
    budget: Annotated[float | None, typer.Option(min=0, metavar="USD", help="For the whole evaluation.")] = None,
    budget_tokens: Annotated[int | None, typer.Option(min=0, metavar="N", help="Likewise, and needs no price.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="The most trials at a time.")] = 4,
    rpm: Annotated[list[str] | None, _rate_option("Requests")] = None,
    tpm: Annotated[list[str] | None, _rate_option("Tokens")] = None,
    min_success: Annotated[
        float,
        typer.Option(min=1, max=100, callback=_a_number, metavar="PERCENT", help="The task success that it needs."),
    ] = 80,
    max_drop: Annotated[
        float, typer.Option(min=0, max=100, callback=_a_number, metavar="POINTS", help="How far below the baseline's.")
    ] = 5,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the trials' order, and of the intervals.")] = 0,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an unfinished evaluation.")] = False,
    scripted: Annotated[bool, typer.Option("--scripted", help="Rehearse against the scripted provider.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The HTML report.  [default: FOLDER/reports/ID.html]")
    ] = None,
    actor: Annotated[str, typer.Option(callback=options.name, metavar="NAME", help="Who runs it.")] = "runfold-eval",
    as_json: options.Json = False,
) -> None:
    """Try a bundle on the corpus, behind hard gates.

    The requests are billed, and no tool has an effect. The same command resumes an evaluation that was stopped. It
    exits with 1 unless the candidate passed and nothing changed meanwhile.
    """
    from runfold.ledger import Ledger
    from runfold.rollout.bundles import Bundle
    from runfold.rollout.corpus import Corpus
    from runfold.rollout.evaluation import Budget, Criteria, Rate, evaluate, outdated
    from runfold.rollout.manifest import Manifest

    refuse_in_playback("evaluated")
    manifest = Manifest.load(folder)
    bundles = Bundle.named(manifest, candidate), None if baseline is None else Bundle.named(manifest, baseline)
    corpus, limits, clients = Corpus.load(manifest.folder), Budget(budget, budget_tokens), None
    requests, tokens = _by_target("--rpm", rpm, manifest.targets), _by_target("--tpm", tpm, manifest.targets)
    rates = {name: Rate(requests.get(name, math.inf), tokens.get(name, math.inf)) for name in {*requests, *tokens}}
    with contextlib.ExitStack() as stack:
        ledger = stack.enter_context(Ledger())
        if scripted:
            from runfold.rollout.corpus import ScriptedClients, scripted_model

            clients = ScriptedClients(ledger, stack.enter_context(scripted_model(corpus)))
        try:
            evaluation = evaluate(
                ledger,
                manifest,
                bundles[0],
                bundles[1],
                corpus,
                clients=clients,
                repeats=repeats,
                seed=seed,
                criteria=Criteria(min_success_percent=min_success, max_drop_points=max_drop),
                budget=limits,
                concurrency=concurrency,
                rates=rates,
                fresh=fresh,
                progress=_print_progress,
                actor=actor,
            )
        except KeyboardInterrupt:
            terminal.note("Stopped. The same command goes on from here.")
            raise
        historical = outdated(ledger, manifest, bundles[0], evaluation) if evaluation.complete else []
    if as_json:
        terminal.print_json(evaluation_json(evaluation, historical))
    else:
        print_evaluation(evaluation, historical)
    home = folder if folder.is_dir() else folder.parent
    write_report(report or home / "reports" / f"{evaluation.id}.html", evaluation, historical)
    if historical or not evaluation.passed:
        raise typer.Exit(1)


def _print_progress(progress: "Progress") -> None:
    from runfold.rollout.evaluation.report import outcome, spent

    done, total, result = progress.done, progress.plan.trials, progress.result
    if result is None:
        start = f"Resuming {progress.plan.id}, with {done:,} of" if done else f"Running {progress.plan.id}:"
        terminal.note(f"{start} {total:,} trials{' done' * bool(done)}.")
        return
    what = f"{result.role:<9} {result.trial.fixture_id}: {outcome(result)}{' (scripted)' * result.trial.scripted}"
    terminal.note(f"[{done:>{len(str(total))}}/{total}] {what}; spent {spent(progress.spend)}")
