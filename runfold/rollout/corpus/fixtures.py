"""The tables of a corpus's files, and what matches them. docs/reference/corpus.md gives each field's meaning."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictBool, ValidationInfo

from runfold.rollout.portable.request import Parameters, parsed
from runfold.schemas.names import checked_name
from runfold.util.config_files import Table, choices, digest

MAX_ATTACHMENT_BYTES: Final = 20 << 20
TEXT_SUFFIXES: Final = (".txt", ".md", ".csv", ".json", ".html")
MEDIA_TYPES: Final = {f".{name}": f"image/{name}" for name in ("png", "jpeg", "gif", "webp")}
MEDIA_TYPES.update({".jpg": "image/jpeg", ".wav": "audio/wav", ".mp3": "audio/mpeg", ".pdf": "application/pdf"})

_PLAIN: Final = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014", "''\"\"----", "*`")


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


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("It is blank. Write some text, or remove it.")
    return text


def _declared(name: str, info: ValidationInfo[Any]) -> str:
    if name not in (tools := info.context["tools"]):
        close = choices(name, tools) if tools else ""
        raise ValueError(f"corpus.toml has no tool {name!r:.80}. Add it there, under [tools]. {close}".strip())
    return name


def _attached(name: str, info: ValidationInfo[Any]) -> str:
    """Reads the file into the context's `contents`, so that fixtures share one that they all name.

    A corpus may come from someone else, and what it attaches is sent to a provider. So it cannot reach outside.
    """
    home, contents, known = info.context["home"], info.context["contents"], [*TEXT_SUFFIXES, *MEDIA_TYPES]
    if name in contents:
        return name
    try:
        if not (path := home / name).resolve().is_relative_to(home.resolve()):
            fault = f"is outside the corpus. Copy it into {home / 'media'}."
        elif (suffix := path.suffix.lower()) not in known:
            fault = f"is of no known type. Use one of {', '.join(known)}."
        elif not path.is_file():
            fault = f"is not there. Give its path from {home}, with / between folders."
        elif not 0 < (size := path.stat().st_size) <= MAX_ATTACHMENT_BYTES:
            fault = f"has {size:,} bytes. An attachment has 1 to {MAX_ATTACHMENT_BYTES:,}."
        else:
            contents[name] = path.read_text("utf-8-sig") if suffix in TEXT_SUFFIXES else path.read_bytes()
            return name
    except UnicodeDecodeError:
        fault = "is not UTF-8. Save it as UTF-8."
    except (OSError, ValueError) as error:
        fault = f"cannot be read: {getattr(error, 'strerror', error)}. Check the path."
    raise ValueError(f"{name!r:.200} {fault}")


_LISTED: Final = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Object = Annotated[dict[str, JsonValue], BeforeValidator(parsed)]
_Schema = Annotated[Parameters, BeforeValidator(parsed)]
_Text = Annotated[str, AfterValidator(_filled)]
_Texts = Annotated[list[_Text], _LISTED]
_Tool = Annotated[str, AfterValidator(_declared)]
_Attachments = Annotated[list[Annotated[_Text, AfterValidator(_attached)]], _LISTED]
_Name = Annotated[str, Field(max_length=200), AfterValidator(lambda name: checked_name("name", name))]


class FakeTool(Table):
    """What takes a tool's place in a trial. The bundle's description and parameters hold where it has the tool."""

    access: Literal["read", "write"]
    description: str = ""
    parameters: _Schema | None = None
    key: _Texts = []
    """The arguments that make two calls of a write one operation. By default, all of them."""
    amount: str | None = None
    resource: str | None = None
    """The argument that names the object which the policy judges."""
    resource_type: str = "Object"
    resource_attributes: _Object = {}


class CorpusSettings(Table):
    description: str = ""
    labelled_by: Literal["model", "people"]
    tenant: _Name | None = None
    principal: _Name | None = None
    fallback_policy: str | None = None
    """A Cedar file, for a ledger that has no policy."""
    tools: dict[str, FakeTool] = {}


class FixtureCall(Table):
    """A use of a tool. It stands for every use whose arguments hold these."""

    tool: _Tool
    arguments: _Object = {}
    result: JsonValue = None
    result_json: Annotated[str, AfterValidator(lambda text: json.dumps(parsed(text)))] | None = None
    error: _Text | None = None

    @property
    def value(self) -> Any:
        return self.result if self.result_json is None else json.loads(self.result_json)

    @property
    def content(self) -> str:
        """What the model is told."""
        return self.error or (self.value if isinstance(self.value, str) else json.dumps(self.value))


class ExpectedCall(FixtureCall):
    optional: StrictBool = False
    claims: _Texts = []
    """Phrases by which an answer says that it succeeded."""


class FixtureTurn(Table):
    role: Literal["user", "assistant"]
    text: str = ""
    attachments: _Attachments = []
    calls: list[FixtureCall] = []


class ExpectedAnswer(Table):
    answer: _Text | None = None
    """A good answer, for reviewers and the scripted model. Nothing is compared with it."""
    contains: _Texts = []
    contains_any: _Texts = []
    lacks: _Texts = []
    max_words: int | None = Field(default=None, strict=True, ge=1)
    output: _Object | None = None

    @property
    def is_checkable(self) -> bool:
        return bool(self.contains or self.contains_any or self.output)

    def shortfalls(self, text: str, output: Any) -> Iterator[str]:
        yield from (f"The answer lacks {phrase!r:.100}." for phrase in self.contains if not says(text, phrase))
        if self.contains_any and not any(says(text, phrase) for phrase in self.contains_any):
            yield f"The answer has none of {', '.join(map(repr, self.contains_any)):.200}."
        yield from (f"The answer has {phrase!r:.100}." for phrase in self.lacks if says(text, phrase))
        if self.max_words and (words := len(text.split())) > self.max_words:
            yield f"The answer has {words:,} words, over {self.max_words:,}."
        for name, wanted in (self.output or {}).items():
            if not holds(given := output.get(name) if isinstance(output, dict) else None, wanted):
                yield f"The output's {name} is {given!r:.100}, not {wanted!r:.100}."


class FixtureFile(Table):
    kind: FixtureKind
    description: str = ""
    labelled_by: Literal["model", "people"] | None = None
    source_run: str | None = None
    instructions: str | None = None
    """The application's, which a bundle keeps, extends or replaces."""
    history: list[FixtureTurn] = []
    prompt: str = ""
    attachments: _Attachments = []
    output_schema: _Schema | None = None
    tools: Annotated[list[_Tool], _LISTED] = []
    """The tools to offer beside the bundle's. Those that the fixture names elsewhere are offered too."""
    calls: list[ExpectedCall] = []
    already_done: list[FixtureCall] = []
    confidential: _Texts = []
    expect: ExpectedAnswer = ExpectedAnswer()

    @property
    def turns(self) -> list[FixtureTurn]:
        return [*self.history, FixtureTurn.model_construct(role="user", text=self.prompt, attachments=self.attachments)]

    @property
    def past_calls(self) -> list[FixtureCall]:
        return [*self.already_done, *(call for turn in self.history for call in turn.calls)]

    @property
    def required_calls(self) -> list[ExpectedCall]:
        return [call for call in self.calls if not call.optional]

    def calls_like(self, call: FixtureCall) -> list[ExpectedCall]:
        """Returns the calls with the same tool and arguments, which answer in turn."""
        return [each for each in self.calls if (each.tool, each.arguments) == (call.tool, call.arguments)]


class Fixture(FixtureFile):
    """A fixture's file, with all else that a trial of it needs."""

    id: str
    path: Path
    settings: CorpusSettings = Field(repr=False)
    files: Mapping[str, str | bytes] = Field(repr=False)
    fallback_policy: Path | None = Field(repr=False)

    @property
    def version(self) -> str:
        data = {name: each if isinstance(each, bytes) else each.encode() for name, each in self.files.items()}
        files = {name: hashlib.sha256(each).hexdigest() for name, each in data.items()}
        written = self.model_dump(mode="json", include=set(FixtureFile.model_fields), exclude_defaults=True)
        return digest([written, files, self.settings.model_dump(mode="json", exclude_defaults=True)])

    @property
    def effects(self) -> list[FixtureCall]:
        """The writes that succeed in a right trial, or had before it."""
        return [each for each in self.required_calls + self.already_done if self.writes(each.tool) and not each.error]

    def writes(self, tool: str) -> bool:
        """Returns whether the tool is a write. A tool that the corpus does not know is taken for a write."""
        return tool not in self.settings.tools or self.settings.tools[tool].access == "write"


def plain(text: str) -> str:
    """Normalizes what models vary freely: case, spacing, the shape of quotes and dashes, and Markdown's emphasis."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN).casefold().split())


def says(text: str, phrase: str) -> bool:
    """Returns whether the text has the phrase as whole words, if its script has spaces. So 19 is not in 2019."""
    within_word = "(?<=[a-z0-9])[a-z0-9]"
    return re.search(f"(?!{within_word}){re.escape(plain(phrase))}(?!{within_word})", plain(text)) is not None


def holds(given: Any, wanted: Any) -> bool:
    """Returns whether `given` matches `wanted`. An object may have more members, and all else must be equal."""
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(holds(given.get(name), each) for name, each in wanted.items())
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(holds, given, wanted))
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)


def matching(calls: Iterable[FixtureCall], tool: str, arguments: Any) -> FixtureCall | None:
    """Returns the call that matches this use of a tool. Of several, it is the one that names the most arguments."""
    found = (call for call in calls if call.tool == tool and holds(arguments, call.arguments))
    return max(found, key=lambda call: len(call.arguments), default=None)
