"""A judge as the manifest declares it."""

import re
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Final, Self

from pydantic import Field, StrictBool, StringConstraints, ValidationInfo, field_validator, model_validator

from runfold.rollout.targets import Target
from runfold.schemas.scores import ScoreSource
from runfold.util.config_files import Table, digest

_FUNCTION: Final = re.compile(r"(.+\.py):(\w+)")
_PAIR_LOSS_PERCENT: Final = 60
"""A candidate that is as good as the stable bundle loses up to half of its pairs."""


class JudgeTable(Table):
    """The fields of [judges.NAME]."""

    function: str | None = Field(None, max_length=200)
    """FILE.py:NAME, in the workflow's folder."""
    rubric: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=20_000)] | None = None
    target: str | None = None
    pair: StrictBool = False
    required: StrictBool = True
    at_least: float = Field(0.5, strict=True, gt=0, le=1)
    max_below_percent: float | None = Field(None, strict=True, ge=0, lt=100)
    """How many runs may score less. By default such a run counts as one with a fault."""
    timeout_seconds: float = Field(60, strict=True, gt=0, le=600)
    allow_redacted: StrictBool = False

    @field_validator("function")
    @classmethod
    def _is_in_the_folder(cls, function: str | None, info: ValidationInfo) -> str | None:
        if function is not None and info.context:
            _code_of(info.context["folder"], function)
        return function

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.function is None) == (self.rubric is None) or (self.rubric is None) != (self.target is None):
            raise ValueError("It is a function or a model. Give it either a function, or a rubric and a target.")
        return self


class Judge(JudgeTable):
    name: str
    version: str
    """The digest of all that decides its scores. The limits are no part of it."""
    model: str | None
    code: str = Field(repr=False)
    """The function's file as it was when the manifest was read, so that the version is that of what runs."""

    @classmethod
    def of(cls, name: str, table: JudgeTable, folder: Path, targets: Mapping[str, Target]) -> Self:
        code = _code_of(folder, table.function) if table.function else ""
        target = targets[table.target] if table.target else None
        asked = target and [table.rubric, target.identity, target.options]
        defaults = {"max_below_percent": _PAIR_LOSS_PERCENT} if table.pair else {}
        found = {
            "name": name,
            "version": digest([table.function, code, asked, table.pair, table.allow_redacted]),
            "model": target and target.model,
            "code": code,
        }
        return cls.model_validate(defaults | table.model_dump(exclude_unset=True) | found)

    @property
    def actor(self) -> str:
        """The actor of its scores: the model or the function, and the version."""
        return f"{self.model or self.function:.200}@{self.version}"

    def sources(self, *, scripted: bool) -> tuple[ScoreSource, ...]:
        """Returns the sources under which a score is its own. No application and no API caller can give those."""
        if self.function:
            return (ScoreSource.FUNCTION,)
        return (ScoreSource.MODEL, ScoreSource.SCRIPTED) if scripted else (ScoreSource.MODEL,)


def _code_of(folder: Path, function: str) -> str:
    if not (match := _FUNCTION.fullmatch(function)):
        raise ValueError(f'It is {function!r:.80}. Name a file and a function in it, as in "judges.py:polite".')
    if not (path := (folder / match[1]).resolve()).is_relative_to(folder.resolve()):
        raise ValueError("Its file is outside the workflow's folder. Move it there.")
    try:
        with tokenize.open(path) as file:  # As Python reads it, so that a BOM or CRLF makes no new version.
            return file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "It is not UTF-8"
        raise ValueError(f"{match[1]} cannot be read: {cause}. Check the file.") from None
