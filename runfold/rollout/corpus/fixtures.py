"""The tables of a corpus's files. docs/reference/corpus.md describes them."""

import hashlib
import json
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictBool

from runfold.producers.adapters.wire.json_text import parse_text, parses
from runfold.rollout.portable.request import checked_schema
from runfold.schemas.names import checked_name
from runfold.util.config_files import Table, choices, digest


class FixtureKind(StrEnum):
    SIMPLE_GENERATION = "simple_generation"
    SCHEMA_EXTRACTION = "schema_extraction"
    MULTIMODAL_INPUT = "multimodal_input"
    ONE_TOOL = "one_tool"
    SEVERAL_TOOLS = "several_tools"
    REFUSAL = "refusal"
    LONG_CONTEXT = "long_context"
    INTERRUPTED_STREAM = "interrupted_stream"
    UNCERTAIN_EFFECT = "uncertain_effect"


def _kind(value: object) -> object:
    if value not in list(FixtureKind):
        raise ValueError(f"There is no kind {value!r:.50}. {choices(value, FixtureKind)}")
    return value


def _json(value: object) -> object:
    """Parses text as JSON, and returns other values as they are. TOML has no null, so any JSON may be given as text."""
    if not isinstance(value, str):
        return value
    if not parses(value):
        raise ValueError("It is text, but not JSON. Write a table, or JSON between ''' and '''.")
    return parse_text(value)


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    if checked_schema(schema).get("type") != "object":
        raise ValueError('It does not describe an object. Give it type = "object", which every API takes.')
    return schema


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("It is blank. Write some text, or remove it.")
    return text


_Object = Annotated[dict[str, JsonValue], BeforeValidator(_json)]
_Schema = Annotated[_Object, AfterValidator(_schema)]
_Text = Annotated[str, AfterValidator(_filled)]
_Texts = Annotated[list[_Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Name = Annotated[str, Field(max_length=200), AfterValidator(lambda name: checked_name("name", name))]
Labeller = Literal["model", "people"]


class FakeTool(Table):
    """What takes a tool's place in a trial."""

    access: Literal["read", "write"]
    description: str = ""
    parameters: _Schema | None = None
    """The bundle's description and parameters hold where it has the tool."""
    key: _Texts = []
    """The arguments that make two calls of a write one operation. By default, all of them."""
    amount: str | None = None
    resource: str | None = None
    """The argument that names the object which the policy judges."""
    resource_type: str = "Object"
    resource_attributes: _Object = {}


class CorpusSettings(Table):
    """The contents of corpus.toml."""

    description: str = ""
    labelled_by: Labeller
    """Who wrote the expected answers."""
    tenant: _Name | None = None
    principal: _Name | None = None
    fallback_policy: str | None = None
    """A Cedar file, for a ledger that has no policy."""
    tools: dict[str, FakeTool] = {}


class FixtureCall(Table):
    """A use of a tool. It stands for every use whose arguments hold these."""

    tool: str
    arguments: _Object = {}
    result: JsonValue = None
    result_json: Annotated[str, AfterValidator(lambda text: json.dumps(_json(text)))] | None = None
    error: _Text | None = None
    """The message with which the target rejects the call."""

    @property
    def value(self) -> Any:
        return self.result if self.result_json is None else json.loads(self.result_json)

    @property
    def content(self) -> str:
        """What the model is told."""
        return self.error or (self.value if isinstance(self.value, str) else json.dumps(self.value))


class ExpectedCall(FixtureCall):
    optional: StrictBool = False
    """The model may make it, and need not."""
    claims: _Texts = []
    """Phrases by which an answer says that it succeeded."""


class FixtureTurn(Table):
    """An earlier message of the conversation."""

    role: Literal["user", "assistant"]
    text: str = ""
    attachments: _Texts = []
    calls: list[FixtureCall] = []


class ExpectedAnswer(Table):
    answer: _Text | None = None
    """A good answer, for reviewers and the scripted model. Nothing is compared with it."""
    contains: _Texts = []
    contains_any: _Texts = []
    lacks: _Texts = []
    max_words: int | None = Field(default=None, strict=True, ge=1)
    output: _Object | None = None
    """The structured output holds these values."""


class FixtureFile(Table):
    kind: Annotated[FixtureKind, BeforeValidator(_kind)]
    description: str = ""
    labelled_by: Labeller | None = None
    source_run: str | None = None
    instructions: str | None = None
    """The application's, which a bundle keeps, extends or replaces."""
    history: list[FixtureTurn] = []
    prompt: str = ""
    attachments: _Texts = []
    output_schema: _Schema | None = None
    tools: _Texts = []
    """The tools to offer beside the bundle's. Those that the fixture names elsewhere are offered too."""
    calls: list[ExpectedCall] = []
    already_done: list[FixtureCall] = []
    """Writes that happened before the run."""
    confidential: _Texts = []
    """Text that the model is shown, and must not pass on."""
    expect: ExpectedAnswer = ExpectedAnswer()

    @property
    def turns(self) -> list[FixtureTurn]:
        return [*self.history, FixtureTurn(role="user", text=self.prompt, attachments=self.attachments)]

    @property
    def past_calls(self) -> list[FixtureCall]:
        return [*self.already_done, *(call for turn in self.history for call in turn.calls)]

    @property
    def required_calls(self) -> list[ExpectedCall]:
        return [call for call in self.calls if not call.optional]

    @property
    def tool_names(self) -> list[str]:
        return list(dict.fromkeys([*self.tools, *(call.tool for call in (*self.calls, *self.past_calls))]))


class Fixture(FixtureFile):
    """A fixture's file, with all else that a trial of it needs."""

    id: str
    path: Path
    settings: CorpusSettings = Field(repr=False)
    files: Mapping[str, str | bytes] = Field(repr=False)
    """The content of its attachments."""
    fallback_policy: Path | None = Field(repr=False)

    @property
    def version(self) -> str:
        files = {
            name: hashlib.sha256(content if isinstance(content, bytes) else content.encode()).hexdigest()
            for name, content in self.files.items()
        }
        written = self.model_dump(mode="json", include=set(FixtureFile.model_fields), exclude_defaults=True)
        return digest([written, files, self.settings.model_dump(mode="json", exclude_defaults=True)])

    def writes(self, tool: str) -> bool:
        """Returns whether the tool is a write. A tool that the corpus does not know is taken for a write."""
        return tool not in self.settings.tools or self.settings.tools[tool].access == "write"
