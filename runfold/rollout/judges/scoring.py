"""Has a judge score a run, once for all that the run has said so far."""

import asyncio
import contextlib
import inspect
import numbers
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Final

from runfold.ops.scores import draft_of, give_score
from runfold.producers.recording.headers import RunHeaders
from runfold.projections.views.models import RunView, ScoreView, View
from runfold.rollout import portable
from runfold.rollout.judges.attempts import attempt
from runfold.rollout.judges.declared import Judge
from runfold.rollout.judges.rubrics import questions
from runfold.rollout.judges.subjects import NoScore, Subject, subject_of
from runfold.rollout.manifest import DATA_TERMS, Manifest
from runfold.rollout.routing.ranking import _conflicts, _RequirementChecker
from runfold.rollout.targets import Clients, Target
from runfold.rollout.verifying.records import declarations
from runfold.run import EntryOptions, set_entry_options
from runfold.runtime.access import runtime_of
from runfold.schemas import RunfoldError, State, Terms
from runfold.schemas.names import JUDGE_PREFIX, TWIN_LABEL
from runfold.schemas.scores import STREAM_PREFIX, ScoreSource
from runfold.schemas.terms import strictest
from runfold.util.config_files import digest

if TYPE_CHECKING:
    from runfold.ledger import Ledger

TRIES: Final = 3
ERROR_SUFFIX: Final = ".error"
"""A judge that gives no score records why, as a category under its name and this."""

_LASTING: Final = ("not_captured", "redacted", "damaged", "gone", "no_answer", "too_long")
_COMMENT_CHARS: Final = 3000

_Scored = tuple[float, str | None, ScoreSource]


class JudgeError(RunfoldError):
    """A judge cannot work as it is declared."""


class Judgement(View):
    """What a judge made of a run. It holds no content."""

    value: float | None = None
    """From 0 to 1. Of a pair, 1 is a win for the run that has the score, and 0.5 a tie."""
    error: str | None = None
    """Why there is no value, in one word."""
    is_final: bool = True
    """False if it is to be tried again."""
    scripted: bool = False


def judgement_of(judge: Judge, run: RunView, *, scripted: bool) -> Judgement | None:
    """Returns what is recorded, or None if this version of the judge has not seen all that the run has said."""
    if score := _latest(judge, judge.name, run, scripted):
        return Judgement(value=float(score.value), scripted=score.source == ScoreSource.SCRIPTED)
    if error := _latest(judge, judge.name + ERROR_SUFFIX, run, scripted):
        return Judgement(error=str(error.value), is_final=error.value in _LASTING or _try_of(error) >= TRIES)
    return None


def judge_run_id(judge: Judge, run_id: str) -> str:
    """Returns the id of the run that holds a model judge's calls about that run."""
    return f"judge-{digest([run_id, judge.name])}{judge.version}"


class Judges:
    """The manifest's judges. Threads may share it. With `scripted`, the scripted provider's verdicts count."""

    def __init__(
        self, ledger: "Ledger", manifest: Manifest, clients: Clients | None = None, *, scripted: bool = False
    ) -> None:
        self._ledger, self._manifest, self._scripted = ledger, manifest, scripted
        self._clients = clients or Clients(ledger)
        self._modules: dict[str, types.ModuleType] = {}
        self._overdue = defaultdict[str, set[object]](set)

    def check(self) -> None:
        """Raises JudgeError if a judge could score no run at all. It sends nothing."""
        for judge in self._manifest.judges.values():
            try:
                if judge.required and runtime_of(self._ledger).redactor and not judge.allow_redacted:
                    raise NoScore("redacted", "The ledger redacts. To judge redacted text, set allow_redacted.")
                self._in_time(judge, self._function if judge.function else self._target)
            except NoScore as error:
                raise JudgeError(f"The judge {judge.name} cannot work. {error}") from None

    def score(self, judge: Judge, run_id: str, twin_id: str | None = None, *, again: bool = False) -> Judgement:
        """Returns the judgement of the run, and makes one try at it unless that is final. A pair needs `twin_id`.

        With `again`, it also tries where it has given up. It raises only the ledger's errors, and a budget's refusal.
        """
        runtime = runtime_of(self._ledger)
        run = self._view(run_id)
        known = run and judgement_of(judge, run, scripted=self._scripted)
        if run is None or (known and known.is_final and not (again and known.error)):
            return known or Judgement(error="gone")
        earlier = _latest(judge, judge.name + ERROR_SUFFIX, run, self._scripted)
        tries = _try_of(earlier) + 1 if earlier else 1
        try:
            subjects = [self._subject(judge, run)]
            if judge.pair:
                subjects.append(self._subject(judge, self._view(twin_id) if twin_id else None, subjects[0]))
            value, comment, source = self._in_time(judge, self._call if judge.function else self._ask, subjects)
            draft = draft_of(judge.name, value, comment and comment[:_COMMENT_CHARS], judge.actor, source)
            found = Judgement(value=value, scripted=source == ScoreSource.SCRIPTED)
        except NoScore as error:
            name, source = judge.name + ERROR_SUFFIX, judge.sources(scripted=False)[0]
            draft = draft_of(name, error.cause, str(error)[:_COMMENT_CHARS], judge.actor, source)
            found = Judgement(error=error.cause, is_final=error.cause in _LASTING or tries >= TRIES)
        if runtime.summary(run_id) is None:  # It was forgotten meanwhile, perhaps before the copy could be found.
            if judge.rubric and self._view(own_id := judge_run_id(judge, run_id)):
                self._ledger.forget(own_id, actor="runfold", reason="The run that it judged is gone.")
            return Judgement(error="gone")
        give_score(runtime, run_id, draft, f"{_basis(run)}-{tries}-")
        return found

    def runs_about(self, run_id: str) -> list[RunView]:
        """Returns the runs in which models have judged that run."""
        found = (self._view(judge_run_id(each, run_id)) for each in self._manifest.judges.values() if each.rubric)
        return list(filter(None, found))

    def _view(self, run_id: str) -> RunView | None:
        """Returns the run with all that this process wrote, so that a worker that lags has nothing judged twice."""
        with contextlib.suppress(LookupError):
            return runtime_of(self._ledger).view(run_id)
        return None

    def _subject(self, judge: Judge, run: RunView | None, like: Subject | None = None) -> Subject:
        with contextlib.suppress(LookupError):
            if run:
                turns = self._ledger.conversation(run.run_id)
                return subject_of(run, turns, allow_redacted=judge.allow_redacted, like=like)
        raise NoScore("gone", "The run, or the one to compare it with, is not in the ledger.")

    def _in_time(self, judge: Judge, work: Callable[..., Any], *arguments: object) -> Any:
        return attempt(lambda: work(judge, *arguments), judge.timeout_seconds, self._overdue[judge.name])

    def _function(self, judge: Judge) -> Callable[..., Any]:
        file, _, name = (judge.function or "").rpartition(":")
        if (key := f"runfold_judges_{digest(judge.code)}") not in self._modules:
            module = sys.modules[key] = types.ModuleType(key)  # Dataclasses look their module up.
            module.__file__ = str(self._manifest.folder / file)
            exec(compile(judge.code, module.__file__, "exec"), vars(module))
            self._modules[key] = module
        if not callable(function := getattr(self._modules[key], name, None)):
            raise NoScore("raised", f"{file} has no function {name}.")
        return function  # type: ignore[no-any-return]

    def _call(self, judge: Judge, subjects: Sequence[Subject]) -> _Scored:
        given = self._function(judge)(*subjects)
        given = asyncio.run(given) if inspect.iscoroutine(given) else given
        value, comment = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        value = value.item() if type(value).__module__ == "numpy" else value
        if not isinstance(value, numbers.Real) or (value < 0 or not value <= 1):
            raise NoScore("bad_value", f"It returned {value!r:.80}, and a score is a boolean or a number from 0 to 1.")
        return float(value), None if comment is None else str(comment), ScoreSource.FUNCTION

    def _target(self, judge: Judge) -> Target:
        manifest, name = self._manifest, judge.target or ""
        checker = _RequirementChecker(manifest, name, declarations(manifest, name), datetime.now(UTC))
        needs = (each for each in manifest.requirements if each.level == "required" and each.fact in DATA_TERMS)
        if found := [*filter(None, map(checker.objection, needs)), *_conflicts(manifest, manifest.target(name), None)]:
            raise NoScore("ruled_out", f"The manifest lets no content go to {name}. {' '.join(found)}")
        self._clients.method(target := manifest.target(name))
        portable.render(questions(judge.rubric or "", target, [])[0][0], target)
        return target

    def _ask(self, judge: Judge, subjects: Sequence[Subject]) -> _Scored:
        target, judged = self._target(judge), subjects[0].view
        asked = questions(judge.rubric or "", target, *(each.transcript() for each in subjects))
        known = [runtime_of(self._ledger).known_runs.get(each.view.run_id, waits=True) for each in subjects]
        terms = strictest(each.terms or Terms(metadata_only=True) for each in known)
        run = self._ledger.run(
            JUDGE_PREFIX + self._manifest.workflow[:200],
            run_id=judge_run_id(judge, judged.run_id),
            tenant=judged.tenant,
            user=judged.user,
            consequential=judged.consequential,
            starts_over=True,
            labels={TWIN_LABEL: judged.run_id, "judge": judge.name, "judge.version": judge.version},
        )
        set_entry_options(run, EntryOptions(headers=RunHeaders(terms=terms)))
        values, replies = [], []
        with run:
            for request, worth in asked:
                reply = portable.send(run, self._clients, target, request)
                if reply.error:
                    raise NoScore("provider", f"{reply.error.kind}: {reply.error.message}")
                if reply.state != State.COMPLETED or reply.output is None:
                    raise NoScore("bad_value", f"The model gave no verdict: {reply.reason or reply.state}.")
                if reply.scripted and not self._scripted:
                    raise NoScore("scripted", "The scripted provider answered, which counts only in a rehearsal.")
                values.append(worth[reply.output["verdict"]])
                replies.append(reply)
        source = ScoreSource.SCRIPTED if any(each.scripted for each in replies) else ScoreSource.MODEL
        reasons = [each.output["reason"][: _COMMENT_CHARS // 3] for each in replies]
        comment = "With this run first: {} With it second: {}".format(*reasons) if judge.pair else reasons[0]
        return sum(values) / len(values), comment, source


def _basis(run: RunView) -> str:
    """Returns a digest of the calls that the run has ended. It begins the id of each score that was given on them."""
    return digest([call.id for call in run.calls if call.ended_at])


def _latest(judge: Judge, name: str, run: RunView, scripted: bool) -> ScoreView | None:
    prefix, sources = f"{STREAM_PREFIX}{_basis(run)}-", judge.sources(scripted=scripted)
    own = (each for each in reversed(run.scores) if (each.name, each.actor) == (name, judge.actor))
    return next((each for each in own if each.source in sources and each.id.startswith(prefix)), None)


def _try_of(error: ScoreView) -> int:
    return int(error.id.split("-")[1])
