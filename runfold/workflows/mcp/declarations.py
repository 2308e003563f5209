"""What an application says of a server's tools. Apart from callables, TOML can say the same."""

from typing import Annotated, Any, Final, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from runfold.util.config_files import Table

OPERATION_ID: Final = "$operation_id"
WHOLE_TEXT: Final = "."

_MADE_BY_THE_CLIENT: Final = (-32700, -32600, -32601, -32603, -32000, -32001)
"""The `mcp` package gives these codes to a reply that was lost or could not be read, too."""


def _unless_callable(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if callable(value) else validate(value)


_OR_CALLABLE: Final = WrapValidator(_unless_callable)
"""With a union in its place, each mistake in a file would also be reported as no callable."""
_AS_LIST: Final = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)


class Check(Table):
    """A call of a tool that only reads, and how its result shows a write's effect."""

    tool: str
    arguments: dict[str, JsonValue] = {}
    at: str = ""
    found: dict[str, JsonValue] = Field(min_length=1)
    contains: bool = False
    absent: JsonValue = None
    mismatch: Literal["unknown", "absent"] = "unknown"

    @field_validator("absent")
    @classmethod
    def _say_something(cls, absent: JsonValue) -> JsonValue:
        if absent is None or (isinstance(absent, str) and absent.strip()) or (isinstance(absent, dict) and absent):
            return absent
        raise ValueError(f"It is {absent!r:.80}, which is no sign of absence. Give a text, or fields and their values.")


class Read(Table):
    name: str | None = None
    description: str | None = None
    version: str = "1"
    timeout: float = 30
    attempts: int = 3
    max_output: int = 65_536
    resource: Annotated[str | None, _OR_CALLABLE] = None


class Write(Read):
    key: Annotated[list[str], _AS_LIST, _OR_CALLABLE]
    amount: Annotated[str | None, _OR_CALLABLE] = None
    operation_id: str | None = None
    idempotent: bool = False
    settle: float = 60
    reconcile: Annotated[Check | None, _OR_CALLABLE] = None
    postcondition: Annotated[Check | None, _OR_CALLABLE] = None
    external_id: Annotated[str, _OR_CALLABLE] = "id"
    rejected: Annotated[list[Any], _AS_LIST] = []
    retryable: Annotated[list[Any], _AS_LIST] = []

    @field_validator("rejected", "retryable")
    @classmethod
    def _prove_something(cls, errors: list[str | int]) -> list[str | int]:
        if wrong := [each for each in errors if not (type(each) is int or (isinstance(each, str) and each.strip()))]:
            raise ValueError(f"{wrong[0]!r:.80} names no error. Give an error's first words, or its JSON-RPC code.")
        if codes := [each for each in errors if each in _MADE_BY_THE_CLIENT]:
            raise ValueError(f"The code {codes[0]} may stand for a lost reply, so it proves nothing. Remove it.")
        return errors

    @property
    def checks(self) -> list[Check]:
        return [each for each in (self.reconcile, self.postcondition) if isinstance(each, Check)]
