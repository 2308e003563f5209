"""What a tool promises, and what may be done about it when it fails."""

import contextlib
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Final, Literal

import sqlalchemy as sa

from runfold.producers.adapters.registry import conversation_form, model_apis
from runfold.producers.context.threads import task_variables
from runfold.schemas import Api
from runfold.workflows.arguments.json_schema import SchemaSignature
from runfold.workflows.arguments.keys import Key, key_from
from runfold.workflows.arguments.signatures import Arguments, SchemaMismatchError, Signature, invalid
from runfold.workflows.errors import Rejected, Retryable, WorkflowError
from runfold.workflows.policy import Resource

ErrorClass = Literal["rejected", "retryable"]

_TOOL_NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_MAX_AMOUNT: Final = 10**15


@dataclass(frozen=True)
class Operation:
    """One business action, however many attempts and runs it takes."""

    id: str
    """Give it to the target, as an idempotency key or a reference by which `reconcile` can find the effect."""
    tool: str
    tenant: str | None
    key: str
    arguments: SimpleNamespace
    attempt: int
    deadline: float
    """A `time.time()` value. An attempt that is not sent by then never is."""


running: Final[ContextVar[Operation]] = ContextVar("runfold_operation")
task_variables.append(running)


def current_operation() -> Operation:
    """Returns the operation that the tool is carrying out, or raises WorkflowError outside a tool."""
    try:
        return running.get()
    except LookupError:
        raise WorkflowError("There is a current operation only inside a guarded tool.") from None


@dataclass(frozen=True)
class Compensation:
    """The write tool that undoes an operation, and its arguments from the operation and its result."""

    tool: Callable[..., Any]
    arguments: Callable[[Operation, Any], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class ToolContract:
    """A tool's function and its promises.

    docs/guides/tools.md explains the fields. A callable that picks from the arguments gets them as attributes.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    access: Literal["read", "write"]
    name: str = ""
    description: str = ""
    version: str = "1"
    schema: Mapping[str, Any] | None = None
    timeout: float = 30
    attempts: int = 3
    max_output: int = 65_536
    errors: Mapping[type[Exception], ErrorClass] = field(default_factory=dict)
    resource: str | Callable[[Any], Resource | str] | None = None
    amount: str | Callable[[Any], int] | None = None
    ignore: Collection[str] = ()
    key: str | Sequence[str] | Callable[[Any], object] | None = None
    idempotent: bool = False
    settle: float = 60
    reconcile: Callable[[Operation], Any] | None = None
    postcondition: Callable[[Operation, Any], Any] | None = None
    external_id: str | Callable[[Any], object] | None = None
    compensation: Compensation | None = None
    latest: Callable[[], "ToolContract"] | None = field(default=None, repr=False)
    """For a tool that is defined elsewhere: returns its contract as it is now, or raises WorkflowError."""
    signature: Signature = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.function.__name__)
        object.__setattr__(self, "description", self.description or inspect.getdoc(self.function) or "")
        object.__setattr__(self, "version", str(self.version))
        if self.schema is None:
            object.__setattr__(self, "signature", Signature(self.function, self.ignore, self.name))
        else:
            signature = SchemaSignature(self.function, self.schema, self.ignore, self.name)
            object.__setattr__(self, "signature", signature)
            object.__setattr__(self, "version", f"{self.version}+{signature.digest}")
        if fault := next(filter(None, self._faults()), None):
            raise WorkflowError(f"The tool {self.name}: {fault}")

    def _faults(self) -> list[str | bool]:
        keys = [self.key] if isinstance(self.key, str) else self.key if isinstance(self.key, Sequence) else []
        named = [each for each in (*keys, self.resource, self.amount) if isinstance(each, str)]
        strangers = ", ".join(name for name in named if name not in self.signature.names)
        secret_keys = ", ".join(self.signature.with_secrets.intersection(keys)) if self.schema is not None else ""
        for_writes = (self.key, self.reconcile, self.postcondition, self.external_id, self.compensation, self.amount)
        undo = self.compensation and getattr(self.compensation.tool, "contract", None)
        is_generator = inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function)
        return [
            self.access not in ("read", "write") and "access is 'read' or 'write'.",
            not _TOOL_NAME.fullmatch(self.name) and "a name has up to 64 letters, digits, _ and -.",
            self.name in {"read", "write"} - {self.access} and "a policy would take that name for its access.",
            not (self.version.isprintable() and 0 < len(self.version) <= 64) and "a version has 1 to 64 characters.",
            is_generator and "it must return its result, not yield it.",
            not (0 < self.timeout <= 86_400 and 0 <= self.settle <= 31_536_000) and "timeout and settle are seconds.",
            (self.attempts < 1 or self.max_output < 1) and "attempts and max_output are at least 1.",
            bool(set(self.errors.values()) - {"rejected", "retryable"}) and "an error is 'rejected' or 'retryable'.",
            strangers and f"it has no parameter {strangers}.",
            secret_keys and f"its key is stored, so it cannot be the secret {secret_keys}.",
            not self.writes and any(for_writes) and "only a write has a key, an amount or a way to confirm or undo it.",
            self.writes and not self.key and "a write needs a key: the arguments that make two calls one operation.",
            self.writes
            and not (self.reconcile or self.postcondition)
            and "a write needs `reconcile` or `postcondition`, because its own word confirms nothing.",
            bool(self.compensation) and not (undo and undo.writes) and "its compensation must be a guarded write tool.",
        ]

    @property
    def writes(self) -> bool:
        return self.access == "write"

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def render(self, api: str) -> dict[str, Any]:
        """Returns an item for the `tools` of a request to that API."""
        if api not in model_apis():
            raise WorkflowError(f"There is no API {api!r:.50}. Choose one of {', '.join(Api)}.")
        schema = json.loads(json.dumps(self.signature.schema))
        return conversation_form(api).declare_tool(self.name, self.description, schema)

    def key_of(self, arguments: Arguments) -> str:
        return arguments.key or self.spellings_of_key(arguments).text

    def spellings_of_key(self, arguments: Arguments) -> Key:
        if self.key is None:
            return Key(arguments.digest, arguments.former_digest)
        if callable(self.key):
            names, picked = None, self.key(arguments.named)
        else:
            names = [self.key] if isinstance(self.key, str) else self.key
            if missing := [name for name in names if name not in arguments.values]:
                raise invalid(f"The operation's key needs {', '.join(missing)}.")
            picked = [arguments.values[name] for name in names]
        parts = picked if isinstance(picked, list | tuple) else [picked]
        return key_from(parts, names, arguments, self.signature, self.name)

    def stored_arguments(self, operation: sa.Row[Any]) -> Arguments | None:
        """Returns an operation's arguments, with its key and digest, or None if they were not kept as they were."""
        arguments = self.signature.stored(
            operation.arguments, operation.digest, operation.seal, operation.short_digests
        )
        return arguments and replace(arguments, key=self.stored_key(operation))

    def stored_key(self, operation: sa.Row[Any]) -> str | None:
        """Returns an operation's key. An operation that was restored from the log has only its arguments to tell it."""
        if operation.key is not None:
            return str(operation.key)
        with contextlib.suppress(Exception):  # The contract's own functions, on what an older one accepted.
            key = self.spellings_of_key(self.signature.from_program(json.loads(operation.arguments)))
            spellings = filter(None, (key.text, key.former))
            return next((each for each in spellings if self.operation_id(operation.tenant, each) == operation.id), None)
        return None

    def operation_id(self, tenant: str | None, key: str) -> str:
        return "op_" + hashlib.sha256(json.dumps([tenant, self.name, key]).encode()).hexdigest()[:24]

    def amount_of(self, arguments: Arguments) -> int:
        amount = 0 if self.amount is None else _picked(self.amount, arguments.named)
        if type(amount) is not int or not 0 <= amount <= _MAX_AMOUNT:
            raise SchemaMismatchError(
                "invalid_arguments", "The arguments are invalid. An amount is a whole number from 0 to 1e15."
            )
        return amount

    def resource_of(self, arguments: Arguments) -> Resource:
        if self.resource is not None:
            picked = _picked(self.resource, arguments.named)
        else:
            picked = self.spellings_of_key(arguments).shown if self.writes else self.name
        return picked if isinstance(picked, Resource) else Resource(str(picked))

    def external_id_of(self, result: Any) -> str | None:
        """Returns the effect's id in a result: by default its `id`, if it has one."""
        found = _picked(self.external_id or "id", result)
        return None if found is None else str(found)

    def class_of(self, error: BaseException) -> ErrorClass | None:
        """Returns the error's class, or None for an error that may have come after the effect."""
        known: dict[type, ErrorClass] = {Rejected: "rejected", Retryable: "retryable", **self.errors}
        return next((known[each] for each in type(error).__mro__ if each in known), None)


def _picked(picker: str | Callable[[Any], Any], source: Any) -> Any:
    if callable(picker):
        return picker(source)
    return source.get(picker) if isinstance(source, Mapping) else getattr(source, picker, None)
