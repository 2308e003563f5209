"""A typed function's arguments and result, as JSON Schema and as checked values."""

import hashlib
import inspect
import json
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, is_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import jsonschema
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from runfold.workflows.errors import WorkflowError

_MAX_PROBLEMS = 5
_MAX_DIGITS = 100


class Misfit(ValueError):
    """A value does not fit the contract. The message is meant for the model, too."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any]
    """Typed, and with defaults."""
    json: str
    """The same for equal values."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.json.encode()).hexdigest()

    @property
    def named(self) -> SimpleNamespace:
        return SimpleNamespace(**self.values)


@dataclass(frozen=True)
class Output:
    value: Any
    json: str


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """Parameters in `ignore`, such as a framework's context, are passed on unseen."""

    def __init__(self, function: Callable[..., Any], ignore: Collection[str]) -> None:
        name, self.native = function.__name__, inspect.signature(function)
        self.ignored = {*ignore, "self", "cls"} & self.native.parameters.keys()
        self.names = [each for each in self.native.parameters if each not in self.ignored]
        try:
            annotations = {key: value for key, value in function.__annotations__.items() if key not in self.ignored}
            hints = get_type_hints(
                SimpleNamespace(__annotations__=annotations),
                getattr(inspect.unwrap(function), "__globals__", {}),
                include_extras=True,
            )
            # Fields get plain names, because a parameter may be called `schema`, `json` or `_x`.
            fields: dict[str, Any] = {f"f{n}": self._field(name, each, hints) for n, each in enumerate(self.names)}
            config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
            self._model = pydantic.create_model(name, __config__=config, **fields)
            self.schema = self._model.model_json_schema(schema_generator=_Untitled)
            self._returns: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hints.get("return", Any))
        except (NameError, pydantic.PydanticUserError) as error:
            raise WorkflowError(
                f"The tool {name} has a type that JSON cannot hold: {str(error).splitlines()[0]} "
                "Name a parameter that is not the model's in `ignore`."
            ) from error
        del self.schema["title"]
        self._validator = jsonschema.Draft202012Validator(self.schema)

    def _field(self, tool: str, name: str, hints: Mapping[str, Any]) -> tuple[Any, Any]:
        parameter = self.native.parameters[name]
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise WorkflowError(f"The tool {tool} must take {name} by name: no *args, **kwargs or positional-only.")
        if name not in hints:
            raise WorkflowError(f"The parameter {name} of the tool {tool} needs a type annotation.")
        if isinstance(parameter.default, FieldInfo):
            return Annotated[hints[name], parameter.default], pydantic.Field(alias=name)
        default = ... if parameter.default is parameter.empty else parameter.default
        return hints[name], pydantic.Field(default, alias=name)

    def from_model(self, given: Any) -> Arguments:
        """JSON that a model wrote. It must fit the schema as it is: `true` is no amount, and neither is "10"."""
        problems = [_problem(each.absolute_path, each.message) for each in self._validator.iter_errors(given)]
        if problems:
            raise Misfit("invalid_arguments", "The arguments are invalid. " + " ".join(problems[:_MAX_PROBLEMS]))
        return self.from_program(given)

    def from_program(self, given: Mapping[str, Any]) -> Arguments:
        try:
            model = self._model.model_validate(given)
            plain = _with_sets_sorted(model, model.model_dump(mode="json", by_alias=True))
        except ValueError as error:
            raise Misfit("invalid_arguments", f"The arguments are invalid. {_problems(error)}") from None
        values = {name: getattr(model, f"f{n}") for n, name in enumerate(self.names)}
        return Arguments(values, json.dumps(plain, sort_keys=True, separators=(",", ":")))

    def output(self, result: Any, max_bytes: int) -> Output:
        try:
            value = self._returns.validate_python(result)
            data = self._returns.dump_json(value, warnings="error", by_alias=True)
        except ValueError as error:
            raise Misfit("invalid_output", f"The result does not fit its type. {_problems(error)}") from None
        if len(data) > max_bytes:
            raise Misfit("output_too_large", f"The result has {len(data):,} bytes; the limit is {max_bytes:,}.")
        return Output(value, data.decode())

    def stored_output(self, text: str | None) -> Output | None:
        """None if it was not kept, or was written by a version of the contract with another type."""
        try:
            return None if text is None else Output(self._returns.validate_json(text), text)
        except ValueError:
            return None


def _with_sets_sorted(value: Any, plain: Any) -> Any:
    """`plain` is the value as JSON. A set's order differs between processes, and a key or a digest must not."""
    if isinstance(value, pydantic.RootModel):
        return _with_sets_sorted(value.root, plain)
    if isinstance(plain, list) and isinstance(value, Set | list | tuple) and len(value) == len(plain):
        members = list(map(_with_sets_sorted, value, plain))
        return sorted(members, key=lambda each: json.dumps(each, sort_keys=True)) if isinstance(value, Set) else members
    if not isinstance(plain, dict):
        return plain
    if isinstance(value, Mapping) and len(value) == len(plain):
        return dict(zip(plain, map(_with_sets_sorted, value.values(), plain.values()), strict=True))
    if isinstance(value, pydantic.BaseModel) or is_dataclass(value):
        fields = getattr(type(value), "__pydantic_fields__", {})
        names: dict[str, str] = {field.serialization_alias or name: name for name, field in fields.items()}
        return {
            key: _with_sets_sorted(getattr(value, names.get(key, str(key)), None), each) for key, each in plain.items()
        }
    return plain


def key_part(value: Any) -> Any:
    """As JSON, and the same however an equal number or instant was written."""
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < _MAX_DIGITS:
        text = f"{value:f}"
        value = text.rstrip("0").removesuffix(".") if "." in text else text
    return _with_sets_sorted(value, to_jsonable_python(value))


def _problem(path: Collection[object], message: str) -> str:
    place = ".".join(map(str, path))
    return f"{place}{': ' if place else ''}{message[:200]}."


def _problems(error: ValueError) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return "It cannot be written as JSON of that type."
    return " ".join(_problem(each["loc"], each["msg"]) for each in error.errors()[:_MAX_PROBLEMS])
