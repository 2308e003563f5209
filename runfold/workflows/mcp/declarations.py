"""What an application says of a server's tools. Apart from callables, TOML can say the same."""

from typing import Annotated, Any, Final, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    StrictInt,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from runfold.util.config_files import Table

OPERATION_ID: Final = "$operation_id"
WHOLE_TEXT: Final = "."

_MADE_BY_THE_CLIENT: Final = (-32700, -32600, -32603, -32000, -32001)
"""The `mcp` package gives these codes to a reply that was lost or could not be read, too."""


def _unless_callable(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if callable(value) else validate(value)


_OR_CALLABLE: Final = WrapValidator(_unless_callable)
"""With a union in its place, each mistake in a file would also be reported as no callable."""
_AS_LIST: Final = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
_Text = Annotated[str, Field(min_length=1)]


class Check(Table):
    """A call of a tool that only reads, and how its result shows a write's effect."""

    tool: str
    arguments: dict[str, JsonValue] = {}
    at: str = ""
    found: dict[str, JsonValue] = Field(min_length=1)
    contains: bool = False
    absent: _Text | Annotated[dict[str, JsonValue], Field(min_length=1)] | None = None
    mismatch: Literal["unknown", "absent"] = "unknown"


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
    rejected: Annotated[list[_Text | StrictInt], _AS_LIST] = []
    retryable: Annotated[list[_Text | StrictInt], _AS_LIST] = []

    @field_validator("rejected", "retryable")
    @classmethod
    def _prove_something(cls, errors: list[str | int]) -> list[str | int]:
        if codes := [each for each in errors if each in _MADE_BY_THE_CLIENT]:
            raise ValueError(f"The code {codes[0]} may stand for a lost reply, so it proves nothing. Remove it.")
        return errors

    @property
    def checks(self) -> list[Check]:
        return [each for each in (self.reconcile, self.postcondition) if isinstance(each, Check)]
