"""A typed function's arguments and result, as JSON Schema and as checked values."""

import contextlib
import functools
import inspect
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import jsonschema
import pydantic
from jsonschema.protocols import Validator
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from runfold.producers.privacy.secret_patterns import is_secret
from runfold.workflows.arguments import defaults
from runfold.workflows.arguments.canonical_json import MASK, CanonicalEncoder, hashed, with_sets_sorted
from runfold.workflows.arguments.type_hints import allows_secrets, place_of
from runfold.workflows.errors import WorkflowError

_MAX_PROBLEMS = 5


class SchemaMismatchError(ValueError):
    """A value does not fit the contract. The message is meant for the model, too."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(problems: str) -> SchemaMismatchError:
    return SchemaMismatchError("invalid_arguments", f"The arguments are invalid. {problems}")


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any]
    """The values, typed and with defaults."""
    json: str
    """As they were written, with secrets masked. Only this is recorded, or shown to a policy."""
    normal: str | None = field(default=None, repr=False)
    """The same for equal values, and for no others. It holds the secrets. None if `json` is that already."""
    secret_of: str | None = None
    """The tool's name, if they hold a secret."""
    is_whole: bool = True
    """Whether `json` says all that the tool gets."""
    may_hide: bool = False
    """Whether other values have the same `json`, as they differ in a secret or an excluded field."""
    key: str | None = None
    """The operation's key, once it is known."""
    former_key: str | None = None
    """Set if runfold 0.1 would have made them another operation, which only `reconcile` may still know of."""
    known_digest: str | None = None
    """The operation's or the approval's digest, once it is known."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    """The texts of their secrets, which an exception may quote."""
    at_default: tuple[defaults.Path, ...] = ()
    """The parameters and fields that have their default values."""
    left_out: tuple[defaults.Path, ...] = ()
    """Those of them that the caller did not give."""
    public: str | None = None
    """`normal` with its secrets masked, if it holds any."""

    @functools.cached_property
    def digest(self) -> str:
        return self.known_digest or self._hashed(self.normal or self.json)

    def _hashed(self, text: str) -> str:
        return hashed(text, secret_of=self.secret_of)

    @functools.cached_property
    def short_digests(self) -> tuple[str, ...]:
        """Returns their digests in code that lacks some of what is `at_default`. The first is for all of that."""
        return self._shortened(self.normal or self.json)

    def _shortened(self, text: str) -> tuple[str, ...]:
        if not self.at_default:
            return ()
        limit = defaults.MAX_SLOW_SHORT_DIGESTS if self.secret_of else defaults.MAX_SHORT_DIGESTS
        plain, public = json.loads(text), json.loads(self.public or "null")
        texts = {compact(defaults.without(plain, each)): each for each in defaults.choices(self.at_default, limit)}
        # Code that lacks every secret has the fast hash, and what is left then holds nothing to guess.
        return tuple(
            hashed(each) if each == compact(defaults.without(public, choice)) else self._hashed(each)
            for each, choice in texts.items()
            if each != text
        )

    def are_those_of(self, digest: str | None, short_digests: str | None = None) -> bool:
        """Returns whether a stored call is this one, but for parameters at their defaults that one of them lacks."""
        if digest == self.digest or digest in self.short_digests:
            return True
        theirs = (short_digests or "").split()
        if digest in theirs and self.digest in theirs:
            return True
        if self.secret_of and self._are_unmasked_in(digest, theirs):
            return True
        former = self.former_digest
        return former not in (None, self.digest) and (digest == former or digest in self._shortened(self.json))

    def _are_unmasked_in(self, digest: str | None, theirs: list[str]) -> bool:
        """Returns whether code that did not declare the secrets made this call. These fast hashes are never stored."""
        return f'"{MASK}"' not in (self.normal or "") and replace(
            self, json=self.normal or self.json, secret_of=None, known_digest=None, public=None
        ).are_those_of(digest, " ".join(theirs))

    @property
    def former_digest(self) -> str | None:
        """Returns the digest that runfold 0.1 gave them, unless it gave it to other arguments too."""
        return hashed(self.json) if self.is_whole and not self.may_hide else None

    @property
    def seal(self) -> str | None:
        """Returns the hash that is stored beside `json`, for `are_whole`."""
        return hashed(self.digest + self.json) if self.is_whole else None

    @property
    def named(self) -> SimpleNamespace:
        return SimpleNamespace(**self.values)


def are_whole(stored: str, digest: str, seal: str | None) -> bool:
    """Returns whether stored arguments are those of the digest, with nothing masked, redacted or left out."""
    if seal is not None:
        return seal == hashed(digest + stored)
    return digest == hashed(stored) and f'"{MASK}"' not in stored


@dataclass(frozen=True)
class Output:
    value: Any
    json: str


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """Checks a function's arguments and result.

    Parameters in `ignore`, such as a framework's context, are passed on unseen.
    """

    def __init__(self, function: Callable[..., Any], ignore: Collection[str], tool: str = "") -> None:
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
        self._tool = tool or name
        self.places = {each: place_of(hints[each]) for each in self.names}
        self.with_secrets = {each for each in self.names if allows_secrets(hints[each])}
        self._returns_secrets = allows_secrets(hints.get("return"))
        del self.schema["title"]
        self._validator: Validator = jsonschema.Draft202012Validator(self.schema)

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
        """Checks JSON that a model wrote. It must fit the schema as it is: `true` is no amount, and neither is "10"."""
        if problems := problems_in(self._validator, given):
            raise invalid(problems)
        return self.from_program(given)

    def from_program(self, given: Mapping[str, Any]) -> Arguments:
        arguments = self._checked(given)
        if not arguments.is_whole and not arguments.secret_of:  # A serializer of its own need not lose anything.
            with contextlib.suppress(SchemaMismatchError):
                return replace(arguments, is_whole=self._checked(json.loads(arguments.json)).normal == arguments.normal)
        return arguments

    def _checked(self, given: Mapping[str, Any]) -> Arguments:
        try:
            model = self._model.model_validate(given)
            plain = with_sets_sorted(model, model.model_dump(mode="json", by_alias=True))
            values = {name: getattr(model, f"f{n}") for n, name in enumerate(self.names)}
            encoder, text = CanonicalEncoder(), compact(plain)
            normal, exact = (self._spelt(each, values, plain) for each in (encoder, CanonicalEncoder(normalizes=False)))
            public = self._spelt(CanonicalEncoder(reveals=False), values, plain) if encoder.met_secret else None
        except ValueError as error:
            raise invalid(_problems(error)) from None
        except RecursionError:
            raise invalid("They are nested too deeply.") from None
        at_default = defaults.always_at_default(self._fields_in(values))
        return Arguments(
            values,
            text,
            normal,
            secret_of=self._tool if encoder.met_secret else None,
            is_whole=exact == text and not encoder.met_secret,
            may_hide=encoder.met_secret or encoder.met_excluded,
            secrets=frozenset(encoder.secrets),
            at_default=at_default,
            left_out=defaults.left_out(given, at_default),
            public=public,
        )

    def _fields_in(self, values: Mapping[str, Any]) -> Iterator[tuple[defaults.Path, bool]]:
        for number, (name, value) in enumerate(values.items()):
            yield from defaults.fields_in(value, self.places[name], (name,))
            yield (name,), defaults.is_default(value, self._model, f"f{number}", self.places[name])

    def _spelt(self, encoder: CanonicalEncoder, values: Mapping[str, Any], plain: Mapping[str, Any]) -> str:
        return compact(
            {
                name: encoder.spell(value, self.places[name], functools.partial(plain.get, name))
                for name, value in values.items()
            }
        )

    def stored(self, text: str | None, digest: str, seal: str | None, short_digests: str | None) -> Arguments | None:
        """Returns stored arguments, or None if they were not kept as they were, or no longer fit the contract."""
        if text is None:
            return None
        try:
            arguments = self.from_program({name: each for name, each in json.loads(text).items() if name in self.names})
        except (ValueError, AttributeError):  # A redaction hook may have left anything.
            return None
        if arguments.secret_of:
            return None
        is_intact = arguments.json == text and not arguments.may_hide and are_whole(text, digest, seal)
        is_same = arguments.are_those_of(digest, short_digests) and f'"{MASK}"' not in text
        return replace(arguments, known_digest=digest) if is_intact or is_same else None

    def key_part(self, part: Any) -> Any:
        """Returns a part of a key as it counts."""
        return part

    def masked(self, given: Any) -> Any:
        """Returns arguments that did not fit, without those that may be secret. A misspelt name may be a secret's."""
        if not (self.with_secrets and isinstance(given, Mapping)):
            return given
        shown = {*self.names} - self.with_secrets
        return {name: value if name in shown else MASK for name, value in given.items()}

    def output(self, result: Any, max_bytes: int) -> Output:
        try:
            value = self._returns.validate_python(result)
            data = self._returns.dump_json(value, warnings="error", by_alias=True)
        except ValueError as error:
            raise SchemaMismatchError(
                "invalid_output", f"The result does not fit its type. {_problems(error)}"
            ) from None
        if len(data) > max_bytes:
            raise SchemaMismatchError(
                "output_too_large", f"The result has {len(data):,} bytes; the limit is {max_bytes:,}."
            )
        return Output(value, data.decode())

    def stored_output(self, text: str | None) -> Output | None:
        """Returns a stored result, or None if it was not kept, or was written by a version of the contract with another
        type.
        """
        try:
            return None if text is None else Output(self._returns.validate_json(text), text)
        except ValueError:
            return None

    def whole_output(self, text: str | None) -> Output | None:
        """Returns what `stored_output` does, or None for a result that has a mask in place of a secret."""
        output = self.stored_output(text)
        return None if output and self._returns_secrets and f'"{MASK}"' in output.json else output


def compact(plain: Any) -> str:
    return json.dumps(plain, sort_keys=True, separators=(",", ":"))


def problems_in(validator: Validator, given: Any, *, quotes: bool = True) -> str:
    """Returns the first few ways in which a value does not fit. Without `quotes`, they hold nothing of the value."""
    return " ".join(
        _problem(
            each.absolute_path,
            _said(each) if quotes or each.validator == "required" else f"It does not fit `{each.validator}`",
        )
        for each in itertools.islice(validator.iter_errors(given), _MAX_PROBLEMS)
    )


def _said(error: jsonschema.ValidationError) -> str:
    """Returns the error's message, which quotes the value unless that is a secret."""
    if error.absolute_path and is_secret(str(error.absolute_path[-1]), str(error.instance)):
        return error.message.replace(repr(error.instance), "The value")
    return error.message


def _problem(path: Collection[object], message: str) -> str:
    place = ".".join(map(str, path))
    return f"{place}{': ' if place else ''}{message[:200]}."


def _problems(error: ValueError) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return "It cannot be written as JSON of that type."
    return " ".join(_problem(each["loc"], each["msg"]) for each in error.errors()[:_MAX_PROBLEMS])
