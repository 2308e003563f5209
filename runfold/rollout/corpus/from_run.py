"""Makes a fixture of a recorded run."""

import contextlib
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import tomlkit

from runfold.ledger import Ledger
from runfold.producers.adapters.portable.parts import Media
from runfold.projections.views.models import RunView, ToolUseView
from runfold.rollout.corpus import loader
from runfold.rollout.corpus.fixtures import MEDIA_TYPES, Fixture, FixtureKind, holds, plain, says
from runfold.rollout.corpus.loader import CorpusError
from runfold.rollout.portable import Message, Request, ToolCall, ToolOutput, recorded
from runfold.schemas import Access, State, ToolStatus
from runfold.schemas.text import well_formed
from runfold.util.config_files import MAX_FILE_BYTES, FileError
from runfold.workflows import WorkflowError

_DECLINES: Final = ("can't", "cannot", "won't", "will not", "unable", "not able", "sorry")
_LONG_CONTEXT_TOKENS: Final = 20_000
_MOST_EARLIER_CALLS: Final = 30
_SUBJECT_WORDS: Final = 8
_INLINE: Final = ("arguments", "result", "output", "output_schema", "parameters")
_SUFFIXES: Final = {media_type: suffix for suffix, media_type in MEDIA_TYPES.items()}


class AddedFixture(NamedTuple):
    fixture: Fixture
    written: list[str]
    notes: list[str]


def add_run(
    ledger: Ledger,
    folder: str | os.PathLike[str],
    run: str | RunView,
    *,
    fixture_id: str | None = None,
    kind: str | None = None,
    contains: Sequence[str] = (),
    confidential: Sequence[str] = (),
    any_answer: bool = False,
) -> AddedFixture:
    """Adds the run's last exchange that can be checked, with its receipts as the tools' results.

    With `any_answer`, a run that has none needs only an answer on the same subject. It overwrites no fixture.
    """
    view, home = ledger.wait(run) if isinstance(run, str) else run, loader.corpus_folder(folder)
    has_declined = bool(view.calls) and view.calls[-1].refused and view.state == State.INCOMPLETE
    if not view.calls or not (view.state == State.COMPLETED or has_declined):
        reads = f"reads {view.state} ({view.reason})" if view.calls else "has no model call"
        remedy = "Choose one that completed or was refused by the model, or write the fixture yourself."
        raise CorpusError(f"The run {view.run_id!r} {reads}, so it does not show what is right. {remedy}")
    fixture_id = fixture_id or re.sub(r"[^A-Za-z0-9_.-]+", "-", view.run_id).strip("-_.")[:64] or "run"
    if not loader.FIXTURE_ID.fullmatch(fixture_id):
        raise CorpusError(f"{fixture_id!r:.80} cannot be a fixture's id. Use up to 64 letters, digits, -, _ and dots.")
    if any(each.stem.lower() == fixture_id.lower() for each in (home / "fixtures").rglob("*.toml")):
        raise CorpusError(f"{home} has a fixture {fixture_id} already. Give this one another id.")
    drafts = (_FixtureDraft(each, recorded(ledger, each), kind, contains) for each in _exchanges(view))
    draft = next(drafts)
    if not (draft.is_checkable or kind):
        draft = next((each for each in drafts if each.is_checkable), draft)
    text = toml_of(draft.document(confidential, any_answer))
    if len(text.encode()) > MAX_FILE_BYTES:
        raise CorpusError(f"The run's text comes to over {MAX_FILE_BYTES:,} bytes. Write its fixture with attachments.")

    name, settings_path = f"fixtures/{fixture_id}.toml", home / loader.FILE_NAME
    is_new = not settings_path.exists()
    known, more = ({}, toml_of(settings_for(view))) if is_new else (loader.read_settings(home).tools, "")
    for tool in sorted(draft.tools - known.keys()):
        more += "\n" + toml_of({"tools": {tool: fake_tool(ledger, tool, draft.request, view.tools)}})
        draft.notes.append(f"Check [tools.{tool}] in corpus.toml against the real tool: access, key, amount, resource.")
    try:
        whole = more if is_new else settings_path.read_text("utf-8-sig") + more
        settings = loader.settings_of(tomllib.loads(whole), settings_path)
        fixture = loader.fixture_of(tomllib.loads(text), home / name, home, settings, dict(draft.media))
    except tomllib.TOMLDecodeError:
        raise CorpusError(f"{settings_path} cannot be added to. Write each tool as a [tools.NAME] table.") from None
    except FileError as error:
        raise CorpusError(f"Nothing was added, as the fixture would have mistakes. {error}") from None
    files = {loader.FILE_NAME: more.encode()} if more else {}
    files |= {each: data for each, data in draft.media.items() if not (home / each).exists()} | {name: text.encode()}
    loader.append_files(home, files)
    return AddedFixture(fixture, [str(home / each) for each in files], draft.notes)


def _exchanges(view: RunView) -> Iterator[RunView]:
    """Yields the run, and then the run up to each earlier answer or request for an approval, the latest first."""
    waited = {use.request for use in view.tools if use.approval_id}
    yield view
    for at, call in reversed(list(enumerate(view.calls[:-1], 1))[-_MOST_EARLIER_CALLS:]):
        if call.state == State.COMPLETED or any(each.id in waited for each in call.tool_requests):
            yield view.model_copy(update={"calls": view.calls[:at]})


def settings_for(view: RunView) -> dict[str, Any]:
    principal = next((entry.principal for entry in view.entries if entry.principal), None)
    return {"labelled_by": "model", "tenant": view.tenant, "principal": principal}


class _FixtureDraft:
    """The last exchange of a view."""

    def __init__(self, view: RunView, request: Request, kind: str | None, contains: Sequence[str]) -> None:
        self._view, self.request, self._kind = view, request, kind
        messages, last = request.messages, view.calls[-1]
        self._outputs = {part.call_id: part for each in messages for part in each.parts if isinstance(part, ToolOutput)}
        self.media, self.tools = dict[str, bytes](), set[str]()
        self.notes = [f"Not copied: {each}" for each in request.left_behind]
        spoken = [at for at, each in enumerate(messages) if each.role == "user" and self._turn(each)]
        if not spoken:
            raise CorpusError(f"The run {view.run_id!r} holds no message of a user's to be the prompt.")
        self._turns = [turn for turn in map(self._turn, messages[: spoken[-1] + 1]) if turn]
        self._calls = list(self._expected_calls(messages[: spoken[-1]], messages[spoken[-1] :]))
        self._required = [call for call in self._calls if not call.get("optional")]
        output = last.structured_output if isinstance(last.structured_output, dict) else None
        answer = last.text if last.text.strip() and output is None and last.state == State.COMPLETED else ""
        results = json.dumps([call.get("result", call.get("result_json")) for call in self._required])
        words = dict.fromkeys(re.findall(r"[A-Za-z0-9][\w-]{3,}", answer))
        identifiers = [each for each in words if re.search(r"\d", each) and not each.isdigit() and says(results, each)]
        self._expect: dict[str, Any] = {
            "answer": None if last.refused else answer,
            "contains": contains or identifiers[:3],
            "contains_any": _DECLINES if last.refused or kind == FixtureKind.REFUSAL else None,
            "output": output,
        }
        self.is_checkable = bool(self._required or output or self._expect["contains"] or self._expect["contains_any"])

    def document(self, confidential: Sequence[str], any_answer: bool) -> dict[str, Any]:
        (*history, asked), calls = self._turns, self._view.calls
        if not (self.is_checkable or any_answer):
            raise CorpusError("Nothing tells a right answer from a wrong one. Name words it needs, with --contains.")
        if not self.is_checkable:
            words = dict.fromkeys(re.findall(r"[^\W_]+", plain(calls[-1].text)))
            self._expect["contains_any"] = sorted(words, key=len, reverse=True)[:_SUBJECT_WORDS]
            self.notes.append("A plain answer passes with any of the recorded one's longest words. Tighten [expect].")
        fitting = {
            FixtureKind.REFUSAL: calls[-1].refused,
            FixtureKind.SEVERAL_TOOLS: len(self._required) > 1,
            FixtureKind.ONE_TOOL: self._required,
            FixtureKind.MULTIMODAL_INPUT: self.media,
            FixtureKind.SCHEMA_EXTRACTION: self._expect["output"],
            FixtureKind.LONG_CONTEXT: any((call.usage.input_tokens or 0) >= _LONG_CONTEXT_TOKENS for call in calls),
        }
        return {
            "kind": self._kind or next((kind for kind in fitting if fitting[kind]), FixtureKind.SIMPLE_GENERATION),
            "labelled_by": "model",
            "source_run": self._view.run_id,
            "instructions": self.request.instructions,
            "prompt": asked["text"],
            "attachments": asked["attachments"],
            "confidential": confidential,
            "output_schema": self.request.output_schema,
            "history": history,
            "calls": self._calls,
            "expect": self._expect,
        }

    def _turn(self, message: Message) -> dict[str, Any] | None:
        """Returns the message as a turn, unless it holds only tools' results."""
        calls = [self._call(call, call.arguments, self._result_shown(call)) for call in message.tool_calls]
        attachments = [self._attachment(part) for part in message.parts if isinstance(part, Media)]
        said = {"text": message.text, "attachments": attachments, "calls": calls}
        return {"role": message.role, **said} if any(said.values()) else None

    def _call(self, call: ToolCall, arguments: dict[str, Any], outcome: dict[str, Any]) -> dict[str, Any]:
        self.tools.add(call.name)
        return {"tool": call.name, "arguments": arguments, **outcome}

    def _result_shown(self, call: ToolCall) -> dict[str, Any]:
        shown = self._outputs.get(call.id)
        return {"error" if shown and shown.is_error else "result": shown.content if shown else ""}

    def _attachment(self, part: Media) -> str:
        if part.data is None or (suffix := _SUFFIXES.get(part.media_type or "")) is None:
            what = "given by its URL" if part.data is None else f"of the type {part.media_type}"
            raise CorpusError(f"A corpus cannot hold the run's attachment {what}. Write its fixture yourself.")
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

        A write is expected once, in the exchange that first asked for it. One that another run had done is optional.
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
                outcome = self._result_shown(call)
                self.notes.append(f"{call.name} has no contract, so its result is what the model was told.")
            elif use.status == ToolStatus.SUCCEEDED:
                outcome = {"result": use.result, "optional": effect not in sent}
            elif use.error and use.error.code == "rejected":
                outcome = {"error": (use.error.message or "").removeprefix(f"{use.tool} failed. ") or "Rejected."}
            else:
                self.notes.append(f"Not copied: a use of {use.tool} ({use.error.code if use.error else use.status}).")
                continue
            effects |= set() if "error" in outcome else {effect}
            self.notes += [f"Any {name} passes for {call.name}, as models word it freely." for name in prose]
            yield self._call(call, arguments, outcome)


def fake_tool(ledger: Ledger, name: str, request: Request, uses: Iterable[ToolUseView]) -> dict[str, Any]:
    """Returns the tool's table. The log has no contract, so the key and amount are the arguments with their values."""
    use = next((each for each in uses if each.tool == name and each.operation_id), None)
    table: dict[str, Any] = {"access": use.access if use else "write"}
    if use and use.access == Access.WRITE and isinstance(use.arguments, dict):
        texts = {n: each if isinstance(each, str) else json.dumps(each) for n, each in use.arguments.items()}
        with contextlib.suppress(WorkflowError):
            key = ledger.operations.get(use.operation_id or "").key
            table["key"] = next((n for n, text in texts.items() if text == key), None)
        table["amount"] = next((n for n, each in use.arguments.items() if each and each == use.asked_amount), None)
    return table | next((spec.model_dump(exclude={"name"}) for spec in request.tools if spec.name == name), {})


def toml_of(document: Mapping[str, Any]) -> str:
    """Returns a JSON object as TOML that a person can go on editing, without its blank fields."""
    return tomlkit.dumps(_laid_out(json.loads(well_formed(json.dumps(document, ensure_ascii=False)))))


def _laid_out(value: Any, name: str = "") -> Any:
    """Returns the value with arguments, results and schemas inline. All other tables get headers."""
    if isinstance(value, str) and "\n" in value and "\r" not in value:
        # tomlkit leaves CR LF unescaped between triple quotes, and tomllib would read that as LF.
        return tomlkit.string(value, multiline=True)
    if not isinstance(value, dict):
        return list(map(_laid_out, value)) if isinstance(value, list) else value
    table = {}
    for key, each in value.items():
        if not each and key != "result":
            continue
        if key not in _INLINE or name == "tools" or isinstance(each, str):
            table[key] = _laid_out(each, key)
        elif "null" in (text := json.dumps(each, ensure_ascii=False)):  # TOML has none, so it is given as JSON text.
            table["result_json" if key == "result" else key] = text
        elif isinstance(each, dict):
            table.setdefault(key, tomlkit.inline_table()).update(each)
        else:
            table[key] = tomlkit.item([[each]])[0][0]  # Or a list of tables would get headers.
    return table
