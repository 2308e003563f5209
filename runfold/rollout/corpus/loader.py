"""A corpus's folder: reads it, and finds mistakes that no field has by itself."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Self

from pydantic_core import to_jsonable_python

from runfold.producers.adapters.output_schema.validation import UncheckableSchemaError, mismatch
from runfold.rollout.corpus.fixtures import CorpusSettings, Fixture, FixtureCall, FixtureFile, FixtureKind, plain
from runfold.schemas import RunfoldError
from runfold.util.config_files import FileError, Mistake, checked, choices, digest, read_toml
from runfold.workflows import CedarPolicy, WorkflowError

FILE_NAME: Final = "corpus.toml"
FIXTURE_ID: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
MAX_FIXTURES: Final = 10_000


class CorpusError(RunfoldError):
    """A corpus cannot be made, added to or tried as it was asked."""


@dataclass(frozen=True)
class Corpus:
    folder: Path
    settings: CorpusSettings
    fixtures: list[Fixture]
    version: str
    """The digest of all that the files mean. Comments, line ends and a byte order mark change nothing."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Loads the corpus from a workflow's folder, or from its own. It raises for the first file with mistakes."""
        corpus, errors = cls.read(folder)
        if errors:
            raise errors[0]
        return corpus

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> tuple[Self, list[FileError]]:
        """Returns the fixtures that are sound, in the order of their ids, and what is wrong with the others."""
        settings = read_settings(home := corpus_folder(folder))
        policy, fixtures, errors = _policy_text(home, settings), [], []
        contents: dict[str, str | bytes] = {}
        for path in _fixture_paths(home / "fixtures"):
            try:
                fixtures.append(fixture_of(read_toml(path), path, home, settings, contents))
            except FileError as error:
                errors.append(error)
        return cls(home, settings, fixtures, digest([{each.id: each.version for each in fixtures}, policy])), errors

    def fixture(self, fixture_id: str) -> Fixture:
        by_id = {fixture.id: fixture for fixture in self.fixtures}
        if fixture_id not in by_id:
            raise CorpusError(f"{self.folder} has no fixture {fixture_id!r:.80}. {choices(fixture_id, by_id)}")
        return by_id[fixture_id]

    @property
    def missing_kinds(self) -> list[FixtureKind]:
        return [kind for kind in FixtureKind if all(fixture.kind != kind for fixture in self.fixtures)]

    @property
    def labelled_by(self) -> list[str]:
        """Who wrote the expected answers: model, people or both."""
        return sorted({fixture.labelled_by or self.settings.labelled_by for fixture in self.fixtures})


def corpus_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder)
    is_home = (path / FILE_NAME).exists() or (path.name == "corpus" and not (path / "manifest.toml").exists())
    return path if is_home and not (path / "corpus").is_dir() else path / "corpus"


def files_in(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def append_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Makes or extends each file, and so overwrites nothing. Unlike a copy, it takes on no file's or folder's mode."""
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("ab") as file:
                file.write(data)
    except OSError as error:
        raise CorpusError(f"{error.filename or folder} cannot be written: {error.strerror}.") from None


def read_settings(home: Path) -> CorpusSettings:
    if not (path := home / FILE_NAME).exists():
        raise FileError(path, Mistake("", "There is no such file.", "Make a corpus with: runfold corpus init"))
    return settings_of(read_toml(path), path)


def settings_of(document: dict[str, Any], path: Path) -> CorpusSettings:
    settings = checked(CorpusSettings, _as_json(document, path), path)
    if mistakes := list(_mistakes_in_tools(settings)):
        raise FileError(path, *mistakes)
    return settings


def fixture_of(
    document: dict[str, Any], path: Path, home: Path, settings: CorpusSettings, contents: dict[str, str | bytes]
) -> Fixture:
    """Returns the checked fixture. `contents` holds the attachments that have been read, and gets its own."""
    written = checked(FixtureFile, _as_json(document, path), path, home=home, tools=settings.tools, contents=contents)
    files = {name: contents[name] for turn in written.turns for name in turn.attachments}
    policy = (home / settings.fallback_policy).absolute() if settings.fallback_policy else None
    fixture = Fixture.model_construct(
        **dict(written), id=path.stem, path=path, settings=settings, files=files, fallback_policy=policy
    )
    if mistakes := [*_mistakes_in_conversation(fixture), *_mistakes_in_expectation(fixture)]:
        raise FileError(path, *mistakes)
    return fixture


def _as_json(document: dict[str, Any], path: Path) -> Any:
    """Returns the document as JSON values. A date without quotes becomes the text that a model would write for it."""
    try:
        return to_jsonable_python(document, inf_nan_mode="strings")
    except ValueError:
        raise FileError(path, Mistake("", "Its tables are nested too deeply.", "Flatten them.")) from None


def _fixture_paths(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".toml" and path.name[0] != ".")
    if not 0 < len(paths) <= MAX_FIXTURES:
        problem = f"It holds {len(paths):,} .toml files."
        raise FileError(folder, Mistake("", problem, f"A corpus has 1 to {MAX_FIXTURES:,} fixtures, a file each."))
    seen: dict[str, Path] = {}
    for path in paths:
        if (other := seen.setdefault(path.stem.lower(), path)) != path:
            raise FileError(path, Mistake("", f"{other} has the same id.", "Rename one of them."))
    return sorted(paths, key=lambda path: path.stem)


def _policy_text(home: Path, settings: CorpusSettings) -> str | None:
    if settings.fallback_policy is None:
        return None
    try:
        CedarPolicy(path := home / settings.fallback_policy)
    except (WorkflowError, ValueError) as error:
        mistake = Mistake("fallback_policy", f"{str(error).rstrip('.')}.", "Mend that file, or name another.")
        raise FileError(home / FILE_NAME, mistake) from None
    return path.read_text("utf-8-sig")


def _misfit(value: Any, schema: dict[str, Any] | None) -> str | None:
    """Returns why a partial value does not fit. As for structured output, time is bounded and nothing is fetched."""
    try:
        return mismatch(schema | {"required": []}, json.dumps(value), is_google=False) if schema else None
    except UncheckableSchemaError as cause:
        return f"the schema cannot be checked: {cause}"


def _mistakes_in_tools(settings: CorpusSettings) -> Iterator[Mistake]:
    for name, tool in settings.tools.items():
        at, known = f"tools.{name:.80}", (tool.parameters or {}).get("properties")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) or name in {"read", "write"} - {tool.access}:
            yield Mistake(at, "That cannot be its name.", "Use up to 64 letters, digits, _ and -.")
        fields = [*(("key", each) for each in tool.key), ("amount", tool.amount), ("resource", tool.resource)]
        for field, named in fields:
            if named and tool.access == "read" and field != "resource":
                yield Mistake(f"{at}.{field}", "Only a write has one.", 'Remove it, or set access = "write".')
            elif named and isinstance(known, dict) and named not in known:
                yield Mistake(f"{at}.{field}", f"There is no parameter {named!r:.80}.", choices(named, known))


def _mistakes_in_conversation(fixture: Fixture) -> Iterator[Mistake]:
    if not FIXTURE_ID.fullmatch(fixture.id):
        remedy = "Rename it with up to 64 letters, digits, -, _ and dots."
        yield Mistake("", "The file's name is the fixture's id, and this cannot be one.", remedy)
    if not (fixture.prompt.strip() or fixture.attachments):
        yield Mistake("prompt", "It is missing.", "Add what the user says.")
    for number, turn in enumerate(fixture.history, 1):
        if not (turn.text.strip() or turn.attachments or turn.calls):
            yield Mistake(f"history[{number}]", "It is empty.", "Give it text, attachments or calls.")
        field, other = ("calls", "assistant") if turn.role == "user" else ("attachments", "user")
        if getattr(turn, field):
            yield Mistake(f"history[{number}].{field}", f"Only the {other} has them.", "Move them to such a turn.")
        yield from _mistakes_in_calls(f"history[{number}].calls", turn.calls, fixture.settings)
    yield from _mistakes_in_calls("calls", fixture.calls, fixture.settings)
    yield from _mistakes_in_calls("already_done", fixture.already_done, fixture.settings)


def _mistakes_in_calls(field: str, calls: Sequence[FixtureCall], settings: CorpusSettings) -> Iterator[Mistake]:
    for number, call in enumerate(calls, 1):
        at, tool = f"{field}[{number}]", settings.tools[call.tool]
        outcomes = sum(each is not None for each in (call.result, call.result_json, call.error))
        if outcomes > 1 or (field != "already_done" and not outcomes):
            yield Mistake(at, f"It has {outcomes} outcomes.", "Give one of result, result_json and error.")
        if field == "already_done" and tool.access == "read":
            yield Mistake(f"{at}.tool", "It is a read, which has no effect.", "Name a write, or remove it.")
        if fault := _misfit(call.arguments, tool.parameters):
            yield Mistake(f"{at}.arguments", f"They do not fit the tool: {fault}.", "Change them, or its parameters.")


def _mistakes_in_expectation(fixture: Fixture) -> Iterator[Mistake]:
    expect, calls, kind = fixture.expect, fixture.required_calls, fixture.kind
    if not (expect.is_checkable or calls):
        yield Mistake("expect", "Any answer would pass.", "Add contains, contains_any, output or a call.")
    if expect.output and (fault := _misfit(expect.output, fixture.output_schema)):
        yield Mistake("expect.output", f"It does not fit output_schema: {fault}.", "Change one of them.")
    for shortfall in expect.shortfalls(expect.answer, expect.output) if expect.answer else ():
        yield Mistake("expect.answer", f"It would fail. {shortfall}", "Change it, or what is expected.")
    for number, secret in enumerate(fixture.confidential, 1):
        if any(plain(secret) in plain(each) for each in (expect.answer or "", *expect.contains)):
            yield Mistake(f"confidential[{number}]", "The expected answer holds it.", "Change one of them.")
    has_media = any(isinstance(each, bytes) for each in fixture.files.values())
    has_effect = bool(fixture.effects or fixture.already_done)
    has, need = {
        FixtureKind.SCHEMA_EXTRACTION: (expect.output is not None, "expect.output"),
        FixtureKind.MULTIMODAL_INPUT: (has_media, "an image, audio or a PDF among its attachments"),
        FixtureKind.ONE_TOOL: (len(calls) == 1, "exactly one call that is not optional"),
        FixtureKind.SEVERAL_TOOLS: (len(calls) > 1, "two or more calls that are not optional"),
        FixtureKind.UNCERTAIN_EFFECT: (has_effect, "a call of a write tool with a result, or already_done"),
    }.get(kind, (True, ""))
    if not has:
        yield Mistake("kind", f"A fixture of the kind {kind} needs {need}.", "Add that, or choose another kind.")
