"""Makes a fixture of a recorded run."""

import contextlib
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import tomlkit

from runfold.producers.adapters.portable.parts import Media
from runfold.projections.views.models import RunView, ToolUseView
from runfold.rollout.corpus import loader
from runfold.rollout.corpus.expectations import holds, plain, says
from runfold.rollout.corpus.fixtures import Fixture, FixtureKind
from runfold.rollout.corpus.loader import CorpusError
from runfold.rollout.portable import Message, Request, ToolCall, ToolOutput, ToolSpec
from runfold.rollout.portable.history import RunHistory
from runfold.runtime.access import runtime_of
from runfold.schemas import Access, State, ToolStatus
from runfold.schemas.text import well_formed
from runfold.util.config_files import MAX_FILE_BYTES, FileError
from runfold.workflows import WorkflowError

if TYPE_CHECKING:
    from runfold.ledger import Ledger

_DECLINES: Final = ("can't", "cannot", "won't", "will not", "unable", "not able", "sorry")
_IDENTIFIER: Final = re.compile(r"[A-Za-z0-9][\w-]{3,}")
_LONG_CONTEXT_TOKENS: Final = 20_000
_MOST_EARLIER_CALLS: Final = 30
_SUBJECT_WORDS: Final = 8
_INLINE: Final = ("arguments", "result", "output", "output_schema", "parameters")
_SUFFIXES: Final = {media_type: suffix for suffix, media_type in reversed(loader.MEDIA_TYPES.items())}


@dataclass(frozen=True)
class AddedFixture:
    fixture: Fixture
    written: list[Path]
    notes: list[str]
    """What a person should check."""


def add_run(ledger: "Ledger", folder: str | os.PathLike[str], run_id: str, **options: Any) -> AddedFixture:
    """Adds a fixture that is made of a recorded run. The options are those of `add_view`."""
    view = ledger.wait(run_id)
    has_declined = bool(view.calls) and view.calls[-1].refused and view.state == State.INCOMPLETE
    if not view.calls or not (view.state == State.COMPLETED or has_declined):
        reads = f"reads {view.state} ({view.reason})" if view.calls else "has no model call"
        raise CorpusError(
            f"The run {run_id!r} {reads}, so it does not show what is right. Choose one that completed or was "
            "refused by the model, or write the fixture yourself."
        )
    return add_view(ledger, folder, view, **options)


def add_view(
    ledger: "Ledger",
    folder: str | os.PathLike[str],
    view: RunView,
    *,
    fixture_id: str | None = None,
    kind: FixtureKind | str | None = None,
    contains: Sequence[str] = (),
    confidential: Sequence[str] = (),
    any_answer: bool = False,
) -> AddedFixture:
    """Adds the run's last exchange that can be checked, with its receipts as the tools' results.

    With `any_answer`, a run that has none needs only an answer on the same subject. It overwrites no fixture.
    """
    home, run_id = loader.corpus_folder(folder), view.run_id
    fixture_id = fixture_id or re.sub(r"[^A-Za-z0-9_.-]+", "-", run_id).strip("-_.")[:64] or "run"
    if not loader.FIXTURE_ID.fullmatch(fixture_id):
        raise CorpusError(f"{fixture_id!r:.80} cannot be a fixture's id. Use up to 64 letters, digits, -, _ and dots.")
    path, settings_path = home / "fixtures" / f"{fixture_id}.toml", home / loader.FILE_NAME
    if any(each.stem.lower() == fixture_id.lower() for each in path.parent.rglob("*.toml")):
        raise CorpusError(f"{home} has a fixture {fixture_id} already. Give this one another id.")
    drafts = (_FixtureDraft(each, request_of(ledger, each), kind, contains) for each in _exchanges(view))
    draft = last = next(drafts)
    if not (last.is_checkable or contains or kind):
        draft = next((each for each in drafts if each.is_checkable), last)
    if any_answer and not draft.is_checkable:
        draft.expect_same_subject()
    text = toml_of(draft.document(confidential))
    if len(text.encode()) > MAX_FILE_BYTES:
        raise CorpusError(f"The run's text comes to over {MAX_FILE_BYTES:,} bytes. Write its fixture with attachments.")

    is_new = not settings_path.exists()
    known = {} if is_new else loader.read_settings(home).tools
    more = toml_of(settings_for(view)) if is_new else ""
    for name in (name for name in draft.tools if name not in known):
        spec = next((each for each in draft.request.tools if each.name == name), None)
        more += "\n" + toml_of({"tools": {name: fake_tool(ledger, name, spec, view.tools)}})
        draft.notes.append(f"Check [tools.{name}] in corpus.toml against the real tool: access, key, amount, resource.")
    try:
        whole = ("" if is_new else settings_path.read_text("utf-8-sig")) + more
        settings = loader.settings_of(tomllib.loads(whole), settings_path)
        fixture = loader.fixture_of(tomllib.loads(text), path, home, settings, dict(draft.media))
    except tomllib.TOMLDecodeError:
        raise CorpusError(f"{settings_path} cannot be added to. Write each tool as a [tools.NAME] table.") from None
    except FileError as error:
        raise CorpusError(f"Nothing was added, as the fixture would have mistakes. {error}") from None
    files = {home / name: data for name, data in draft.media.items()} | {path: text.encode()}
    try:
        for each in files:
            each.parent.mkdir(parents=True, exist_ok=True)
        if more:
            with settings_path.open("a", encoding="utf-8") as file:
                file.write(more)
        for each, data in files.items():
            each.write_bytes(data)
    except OSError as error:
        raise CorpusError(f"{error.filename or home} cannot be written: {error.strerror}.") from None
    return AddedFixture(fixture, [*[settings_path][: bool(more)], *files], draft.notes)


def request_of(ledger: "Ledger", view: RunView) -> Request:
    """Returns the conversation as of the view's last call."""
    return RunHistory(runtime_of(ledger).tool_context, view).request


def _exchanges(view: RunView) -> Iterator[RunView]:
    """Yields the run, and then the run up to each earlier answer or request for an approval, the latest first."""
    waited = {use.request for use in view.tools if use.approval_id}
    yield view
    for at, call in reversed(list(enumerate(view.calls[:-1], 1))[-_MOST_EARLIER_CALLS:]):
        if call.state == State.COMPLETED or any(each.id in waited for each in call.tool_requests):
            yield view.model_copy(update={"calls": view.calls[:at]})


def settings_for(view: RunView) -> dict[str, Any]:
    principal = next((entry.principal for entry in view.entries if entry.principal), None)
    return _without_blanks({"labelled_by": "model", "tenant": view.tenant, "principal": principal})


class _FixtureDraft:
    """The last exchange of a view."""

    def __init__(self, view: RunView, request: Request, kind: str | None, contains: Sequence[str]) -> None:
        self._view, self.request, self._given_kind = view, request, kind
        messages, last = request.messages, view.calls[-1]
        self._outputs = {part.call_id: part for each in messages for part in each.parts if isinstance(part, ToolOutput)}
        self.media: dict[str, bytes] = {}
        self.tools: dict[str, None] = {}
        self.notes = [f"Not copied: {each}" for each in request.left_behind]
        spoken = [at for at, each in enumerate(messages) if each.role == "user" and self._turn(each)]
        if not spoken:
            raise CorpusError(f"The run {view.run_id!r} holds no message of a user's to be the prompt.")
        self._history = [turn for turn in map(self._turn, messages[: spoken[-1]]) if turn]
        self._asked = self._turn(messages[spoken[-1]])
        self._calls = list(self._expected_calls(messages[: spoken[-1]], messages[spoken[-1] :]))
        self._required = [call for call in self._calls if "optional" not in call]
        output = last.structured_output if isinstance(last.structured_output, dict) else None
        answer = last.text if last.text.strip() and output is None and last.state == State.COMPLETED else None
        self._expect = {
            "answer": None if last.refused else answer,
            "contains": list(contains) or self._identifiers_from_results(answer or ""),
            "contains_any": list(_DECLINES) if last.refused or kind == FixtureKind.REFUSAL else None,
            "output": output and _as_table(output),
        }

    @property
    def is_checkable(self) -> bool:
        return bool(self._required) or any(self._expect[name] for name in ("contains", "contains_any", "output"))

    def expect_same_subject(self) -> None:
        words = dict.fromkeys(re.findall(r"[^\W_]+", plain(self._view.calls[-1].text)))
        self._expect["contains_any"] = sorted(words, key=len, reverse=True)[:_SUBJECT_WORDS]
        self.notes.append("A plain answer passes with any of the recorded one's longest words. Tighten its [expect].")

    def document(self, confidential: Sequence[str]) -> dict[str, Any]:
        if not self.is_checkable:
            raise CorpusError(
                "Nothing tells a right answer from a wrong one. Name words that it needs, with --contains."
            )
        document = {
            "kind": str(self._given_kind or self._kind()),
            "labelled_by": "model",
            "source_run": self._view.run_id,
            "instructions": self.request.instructions,
            "prompt": self._asked.get("text"),
            "attachments": self._asked.get("attachments"),
            "confidential": list(confidential),
            "output_schema": self.request.output_schema and _as_table(self.request.output_schema),
            "history": self._history,
            "calls": self._calls,
            "expect": _without_blanks(self._expect),
        }
        return _without_blanks(document)

    def _turn(self, message: Message) -> dict[str, Any]:
        """Returns the message as a turn, which is empty if the message holds only tools' results."""
        calls = []
        for call in message.tool_calls:
            calls.append({"tool": call.name, "arguments": _as_table(call.arguments), **self._result_shown(call.id)})
            self.tools[call.name] = None
        attachments = [self._save_attachment(part) for part in message.parts if isinstance(part, Media)]
        said = _without_blanks({"text": message.text, "attachments": attachments, "calls": calls})
        return {"role": message.role, **said} if said else {}

    def _result_shown(self, call_id: str) -> dict[str, Any]:
        shown = self._outputs.get(call_id)
        return {"error" if shown and shown.is_error else "result": shown.content if shown else ""}

    def _save_attachment(self, part: Media) -> str:
        if part.data is None or (suffix := _SUFFIXES.get(part.media_type or "")) is None:
            what = "given by its URL" if part.data is None else f"of the type {part.media_type}"
            raise CorpusError(
                f"The run has an attachment {what}, which a corpus cannot hold. Write its fixture yourself."
            )
        name = f"media/{hashlib.sha256(part.data).hexdigest()[:16]}{suffix}"
        self.media[name] = part.data
        return name

    def _use_of(self, call: ToolCall) -> ToolUseView | None:
        of_tool = [use for use in self._view.tools if use.tool == call.name]
        alike = [use for use in of_tool if holds(use.arguments, call.arguments)]  # Ids repeat, and go missing.
        named = [use for use in of_tool if use.call_id == call.id]
        return next(reversed([use for use in named if use in alike] or alike or named), None)

    def _expected_calls(self, history: Sequence[Message], exchange: Sequence[Message]) -> Iterator[dict[str, Any]]:
        """Yields the calls with their receipts, which say what happened whatever the model was told.

        A write is expected once, in the exchange that first asked for it.
        """
        before = filter(None, (self._use_of(call) for message in history for call in message.tool_calls))
        effects = {use.operation_id for use in before if use.status == ToolStatus.SUCCEEDED}
        sent = {use.operation_id for use in self._view.tools if not use.from_record}
        for call in (call for message in exchange for call in message.tool_calls):
            prose = [name for name, each in call.arguments.items() if isinstance(each, str) and " " in each.strip()]
            arguments = {name: each for name, each in call.arguments.items() if name not in prose and each is not None}
            use = self._use_of(call)
            effect = use.operation_id if use else json.dumps([call.name, arguments], sort_keys=True)
            if effect in effects and (use is None or use.access == Access.WRITE):
                self.notes.append(f"Not copied: a repeated use of {call.name}.")
                continue
            if use is None:
                outcome = self._result_shown(call.id)
                self.notes.append(f"{call.name} has no contract, so its result is what the model was told.")
            elif use.status == ToolStatus.SUCCEEDED:
                outcome = {"result": use.result} if _fits_toml(use.result) else {"result_json": json.dumps(use.result)}
                outcome |= {"optional": True} if effect not in sent else {}  # Another run had done it.
            elif use.error and use.error.code == "rejected":
                outcome = {"error": (use.error.message or "").removeprefix(f"{use.tool} failed. ") or "Rejected."}
            else:
                self.notes.append(f"Not copied: a use of {use.tool} ({use.error.code if use.error else use.status}).")
                continue
            effects |= set() if "error" in outcome else {effect}
            self.notes += [f"Any {name} passes for {call.name}, as models word it freely." for name in prose]
            self.tools[call.name] = None
            yield {"tool": call.name, "arguments": _as_table(arguments), **outcome}

    def _identifiers_from_results(self, answer: str) -> list[str]:
        """Returns identifiers that the answer took from a tool's result."""
        results = json.dumps([call.get("result", call.get("result_json")) for call in self._required])
        found = (each for each in _IDENTIFIER.findall(answer) if not each.isalpha() and not each.isdigit())
        return [each for each in dict.fromkeys(found) if re.search(r"\d", each) and says(results, each)][:3]

    def _kind(self) -> FixtureKind:
        tokens = max(call.usage.input_tokens or 0 for call in self._view.calls)
        fitting = {
            FixtureKind.REFUSAL: self._view.calls[-1].refused,
            FixtureKind.SEVERAL_TOOLS: len(self._required) > 1,
            FixtureKind.ONE_TOOL: len(self._required) == 1,
            FixtureKind.MULTIMODAL_INPUT: bool(self.media),
            FixtureKind.SCHEMA_EXTRACTION: bool(self._expect["output"]),
            FixtureKind.LONG_CONTEXT: tokens >= _LONG_CONTEXT_TOKENS,
        }
        return next((kind for kind, fits in fitting.items() if fits), FixtureKind.SIMPLE_GENERATION)


def fake_tool(ledger: "Ledger", name: str, spec: ToolSpec | None, uses: Iterable[ToolUseView]) -> dict[str, Any]:
    """Returns the tool's table for corpus.toml.

    The log has no contract, so the key and the amount are guessed from the arguments that had their values.
    """
    use = next((each for each in uses if each.tool == name and each.operation_id), None)
    table = {"access": use.access if use else "write", "description": spec and spec.description}
    if use and use.access == Access.WRITE and isinstance(use.arguments, dict):
        texts = {n: each if isinstance(each, str) else json.dumps(each) for n, each in use.arguments.items()}
        with contextlib.suppress(WorkflowError):
            key = ledger.operations.get(use.operation_id or "").key
            table["key"] = next((n for n, text in texts.items() if text == key), None)
        table["amount"] = next((n for n, each in use.arguments.items() if each and each == use.asked_amount), None)
    return _without_blanks({**table, "parameters": spec and _as_table(spec.parameters)})


def _as_table(value: dict[str, Any]) -> Any:
    return value if _fits_toml(value) else json.dumps(value, ensure_ascii=False)


def _without_blanks(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value}


def _fits_toml(value: Any) -> bool:
    """Returns whether TOML can hold a JSON value. It has no null, and its integers have 64 bits."""
    if isinstance(value, Mapping | list):
        return all(map(_fits_toml, value.values() if isinstance(value, Mapping) else value))
    return value is not None and not (isinstance(value, int) and abs(value) >= 2**63)


def toml_of(document: Mapping[str, Any]) -> str:
    """Returns a JSON object as TOML that a person can go on editing."""
    return tomlkit.dumps(_laid_out(json.loads(well_formed(json.dumps(document, ensure_ascii=False)))))


def _laid_out(value: Any, name: str = "", is_inline: bool = False) -> Any:
    """Returns the value with arguments, results and schemas inline. All other tables get headers."""
    if isinstance(value, str) and "\n" in value and "\r" not in value and not is_inline:
        # tomlkit leaves CR LF unescaped between triple quotes, and tomllib would read that as LF.
        return tomlkit.string(value, multiline=True)
    is_inline = is_inline or name in _INLINE
    if isinstance(value, dict):
        table: dict[str, Any] = tomlkit.inline_table() if is_inline else {}
        table.update({key: _laid_out(each, "" if name == "tools" else key, is_inline) for key, each in value.items()})
        return table
    if isinstance(value, list):
        items: list[Any] = tomlkit.array() if is_inline else []
        items.extend(_laid_out(each, "", is_inline) for each in value)
        return items
    return value
