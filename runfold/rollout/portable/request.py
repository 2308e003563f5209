"""A request that can go to any API."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Final, Literal, Self

import jsonschema
from pydantic import Field, JsonValue, PlainSerializer, ValidationError, field_validator, model_validator
from pydantic.functional_validators import AfterValidator

from runfold.producers.adapters.portable.any_form import is_portable, read_any
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Media, Message, OwnMessages, Text, Value
from runfold.producers.adapters.portable.transcript import NotPortableError
from runfold.producers.adapters.wire.json_text import parse_text, parses
from runfold.producers.adapters.wire.shapes import Json
from runfold.schemas import Api, RunfoldError
from runfold.workflows.guard import contracts_of

HELD_BY_PROVIDER: Final = frozenset({Capability.SERVER_STATE, Capability.BACKGROUND, Capability.MANAGED_AGENTS})


class UnsupportedError(RunfoldError):
    """The target cannot do all that the request asks. Nothing was sent."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return " ".join(self.reasons)


@contextmanager
def refusing() -> Iterator[None]:
    """Surrounds the reading of an application's request, which may have any shape."""
    try:
        yield
    except NotPortableError as error:
        raise UnsupportedError([f"The request holds {error}, which has no portable form."]) from None
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc']))} ({each['msg']})" for each in error.errors()[:3]]
        raise UnsupportedError([f"Its {error.title} has no portable {fault}." for fault in faults]) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UnsupportedError([f"The request has no shape that its API takes ({type(error).__name__})."]) from error


def with_conversation(fields: Json, rewrite: Callable[[str | None], str | None] = lambda given: given) -> Json:
    """Returns a request's fields with `messages` read from any API's own form. Raises `UnsupportedError`.

    System messages join the instructions. `rewrite` is applied to those that come before the conversation.
    """
    given, instructions = fields.get("messages", ()), fields.get("instructions")
    given = [{"role": "user", "parts": given}] if isinstance(given, str) else given
    if isinstance(given, list | tuple) and all(map(is_portable, given)):
        return fields | {"instructions": rewrite(instructions), "messages": given}
    with refusing():
        said, messages = read_any(given)
        opening = rewrite("\n\n".join(filter(None, [instructions, said.opening])) or None)
        notes = tuple(dict.fromkeys([*fields.get("left_behind", ()), *said.left_behind]))
        messages = messages or (Message(role="user", parts=(Text(text=""),)),)  # With none, a loop would resume.
        return fields | {"instructions": said.instructions_after(opening), "messages": messages, "left_behind": notes}


def checked_schema(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    _check_schema(json.dumps(schema))
    return schema


@functools.lru_cache(maxsize=256)
def _check_schema(text: str) -> None:
    """It is cached, since a check takes milliseconds and a workflow uses the same few schemas in every run."""
    schema = json.loads(text)
    try:
        jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"It is not a JSON Schema at {error.json_path}: {error.message:.200}. Mend that.") from None
    except RecursionError:
        raise ValueError("It is nested too deeply to check. Flatten it with $defs.") from None


def parsed(value: object) -> object:
    """Takes JSON text for a table, because TOML has no null."""
    if isinstance(value, str) and not parses(value):
        raise ValueError("It is text, but not JSON. Write a table, or give it as JSON text between ''' and '''.")
    return parse_text(value) if isinstance(value, str) else value


def _of_an_object(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if schema.get("type") != "object":
        raise ValueError('It does not describe an object. Give it type = "object", which every API takes.')
    return schema


Schema = Annotated[dict[str, JsonValue], AfterValidator(checked_schema)]
Parameters = Annotated[Schema, AfterValidator(_of_an_object)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]


class ToolSpec(Value):
    """An application tool, as the model sees it."""

    name: ToolName
    description: str = ""
    parameters: Parameters = {"type": "object", "properties": {}}

    @classmethod
    def of(cls, tool: Callable[..., Any]) -> Self:
        """Returns the spec of a function under `@tool`."""
        (contract,) = contracts_of([tool]).values()
        return cls(name=contract.name, description=contract.description, parameters=contract.signature.schema)


class Held(Value):
    """A reply that a provider has stored, with all that was said before it."""

    api: Api
    id: str = Field(min_length=1)


class Request(Value):
    instructions: str | None = None
    messages: tuple[Message, ...] = ()
    """They may be given in any API's own form. A string stands for one message of the user's."""
    output_schema: Schema | None = None
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    required_tool: str | None = None
    """The one tool that the model must call. It outranks `tool_choice`."""
    parallel_tool_calls: bool = True
    stop: tuple[str, ...] = ()
    max_output_tokens: int | None = Field(default=None, ge=1)
    capabilities: Annotated[frozenset[Capability], PlainSerializer(sorted, list[str], "json")] = frozenset()
    options: dict[Api, dict[str, JsonValue]] = {}
    """Arguments of the SDK's method, by API. They go on top of the target's."""
    continues: Held | None = None
    """What `messages` follow on from. It needs server_state."""
    left_behind: tuple[str, ...] = ()
    """What was found in a run or in an API's own form, and could not be made portable."""

    @model_validator(mode="before")
    @classmethod
    def _in_portable_form(cls, fields: Any) -> Any:
        return with_conversation(fields) if isinstance(fields, dict) else fields

    @field_validator("messages", mode="wrap")
    @classmethod
    def _keeps_own_form(cls, given: Any, checked: Callable[[Any], Any]) -> Any:
        return given if isinstance(given, OwnMessages) else checked(given)

    @field_validator("tools")
    @classmethod
    def _named_once(cls, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise ValueError(f"Two tools are named {twice[0]}. Give each name once.")
        return tools

    @property
    def media(self) -> list[Media]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Media)]

    @property
    def modalities(self) -> frozenset[str]:
        return frozenset({"text", *(part.type for part in self.media)})

    @property
    def is_stored(self) -> bool:
        """Returns whether the provider is asked to keep it. A job or an agent cannot run otherwise."""
        return bool(self.capabilities & HELD_BY_PROVIDER)

    def but(self, **changes: Any) -> "Request":
        """Returns a copy with other values, which are checked."""
        return Request(**{**dict(self), **changes})

    def then(self, *messages: Any) -> "Request":
        """Returns a copy whose conversation goes on with these. A string is the user's."""
        more = [{"role": "user", "parts": each} if isinstance(each, str) else each for each in messages]
        return self.but(messages=[*self.messages, *more])
