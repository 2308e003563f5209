"""The manifest: what a workflow needs of a provider, and the targets that it may use.

docs/guides/routing.md describes the file.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Annotated, Any, Final, Generic, Literal, NamedTuple, Self, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from runfold.rollout.judges.declared import Judge, JudgeTable
from runfold.rollout.targets import Target
from runfold.schemas import RunfoldError
from runfold.schemas.names import checked_name
from runfold.util.config_files import FileError, Mistake, Table, checked, choices, digest, read_toml

FILE_NAME: Final = "manifest.toml"

Boundary = Literal["application", "account", "provider"]
BOUNDARIES: Final[tuple[str, ...]] = get_args(Boundary)
"""Where content may come to rest, narrowest first."""

DATA_TERMS: Final = ("retention_boundary", "retention_days", "residency")

_TARGET_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_Value = TypeVar("_Value")


class UnknownTargetError(RunfoldError, LookupError):
    """The manifest has no target of that name."""


def checked_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or not text.isprintable() or " " in text:
        raise ValueError(f"{text!r:.80} is no URL. Give the https:// address of the contract or the page that says so.")
    if "@" in parts.netloc:
        raise ValueError("The URL holds a user name or a password. Take it out, since the URL is shown and logged.")
    return text


def _places(value: object) -> object:
    places = [value] if isinstance(value, str) else value
    return (
        [each.strip().lower() if isinstance(each, str) else each for each in places]
        if isinstance(places, list)
        else places
    )


_Places = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=64)]], Field(min_length=1), BeforeValidator(_places)
]
_Days = Annotated[int, Field(strict=True, ge=0, le=36_500)]


class Needs(Table):
    """The fields of [capabilities.required] and of [capabilities.preferred]."""

    modalities: list[Literal["text", "image", "audio", "document"]] = []
    structured_output: StrictBool = False
    streaming: StrictBool = False
    state_owner: Literal["application", "provider"] | None = None
    tools: list[Literal["application", "hosted_search", "code_execution", "managed_agents"]] = []
    background: StrictBool = False
    citations: StrictBool = False
    prompt_caching: StrictBool = False
    trace: list[Literal["request_id", "served_model", "usage", "cached_tokens", "reasoning_tokens"]] = []
    retention_boundary: Boundary | None = None
    """The widest boundary that is acceptable."""
    retention_days: _Days | None = None
    """The most days for which content may be kept."""
    residency: _Places | None = None
    """Content is processed and kept nowhere else."""
    latency_seconds: float | None = Field(default=None, strict=True, gt=0, le=86_400)
    """The longest that the whole reply to a one-line request may take."""
    recovery: list[Literal["resend", "fetch", "resume_stream", "cancel"]] = []

    @property
    def forbids_retention(self) -> bool:
        """Whether the provider may keep no content at all."""
        return self.retention_boundary == "application" or self.retention_days == 0


class Declaration(Table, Generic[_Value]):
    """What no probe can show, and who says so."""

    value: _Value
    evidence: Annotated[str, Field(max_length=2000), AfterValidator(checked_url)]
    checked: date | None = None
    expires: date | None = None
    """The last day on which it holds."""


class Declared(Table):
    """The fields of [declared.TARGET]."""

    retention_boundary: Declaration[Boundary] | None = None
    retention_days: Declaration[_Days] | None = None
    residency: Declaration[_Places] | None = None
    managed_agents: Declaration[StrictBool] | None = None

    @property
    def is_agent(self) -> bool:
        """Whether the target's `model` names an agent, which takes only requests for one."""
        return bool(self.managed_agents and self.managed_agents.value)

    def by_fact(self) -> dict[str, Declaration[Any]]:
        return {
            "tools.managed_agents" if name == "managed_agents" else name: declaration
            for name, declaration in self
            if declaration is not None
        }


class _Capabilities(Table):
    required: Needs = Needs()
    preferred: Needs = Needs()


class _File(Table):
    workflow: Annotated[str, AfterValidator(lambda name: checked_name("workflow", name))]
    stale_after_days: float = Field(default=30, strict=True, gt=0, le=3650)
    capabilities: _Capabilities = _Capabilities()
    targets: dict[str, Target] = Field(min_length=1, max_length=100)
    declared: dict[str, Declared] = {}
    judges: dict[str, JudgeTable] = Field({}, max_length=20)


class Requirement(NamedTuple):
    fact: str
    """Such as modalities.image, background or retention_days."""
    level: Literal["required", "preferred"]
    wanted: Any = True
    """True, or the limit."""

    def __str__(self) -> str:
        wanted = ", ".join(self.wanted) if isinstance(self.wanted, list) else self.wanted
        return self.fact if self.wanted is True else f"{self.fact} = {wanted}"


@dataclass(frozen=True)
class Manifest:
    path: Path
    workflow: str
    required: Needs
    preferred: Needs
    requirements: tuple[Requirement, ...]
    """One for each fact: the required ones, then the preferred, in the file's order."""
    targets: dict[str, Target]
    declared: dict[str, Declared]
    """What is declared of each target. Every target has an entry."""
    stale_after: timedelta
    judges: dict[str, Judge]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Loads the manifest from the file, or from the folder that holds manifest.toml."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        document = read_toml(path)
        file = checked(_File, document, path)
        if mistakes := list(_mistakes(file)):
            raise FileError(path, *mistakes)
        needs, written = file.capabilities, document.get("capabilities", {})
        return cls(
            path=path.absolute(),
            workflow=file.workflow,
            required=needs.required,
            preferred=needs.preferred,
            requirements=(
                *_requirements(needs.required, "required", list(written.get("required", ()))),
                *_requirements(needs.preferred, "preferred", list(written.get("preferred", ()))),
            ),
            targets=file.targets,
            declared={name: file.declared.get(name, Declared()) for name in file.targets},
            stale_after=timedelta(days=file.stale_after_days),
            judges={name: Judge.of(name, table, path.parent, file.targets) for name, table in file.judges.items()},
        )

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def retention_version(self) -> str:
        """The digest of all that is wanted and declared on retention and residency. A new URL or date is no change."""
        wanted = {f"{each.level} {each.fact}": each.wanted for each in self.requirements if each.fact in DATA_TERMS}
        declared = {
            f"{name} {fact}": declaration.value
            for name, facts in self.declared.items()
            for fact, declaration in facts.by_fact().items()
            if fact in DATA_TERMS
        }
        terms = wanted | declared
        return digest({name: sorted(set(value)) if isinstance(value, list) else value for name, value in terms.items()})

    def target(self, name: str) -> Target:
        if name not in self.targets:
            raise UnknownTargetError(f"{self.path} has no target {name!r:.80}. {choices(name, self.targets)}")
        return self.targets[name]


def _requirements(needs: Needs, level: Literal["required", "preferred"], order: list[str]) -> Iterator[Requirement]:
    for name in order:
        value = getattr(needs, name)
        if name in (*DATA_TERMS, "latency_seconds"):
            yield Requirement(name, level, value)
        elif value is True:
            yield Requirement(name, level)
        elif value:
            members = [value] if isinstance(value, str) else dict.fromkeys(value)
            yield from (Requirement(f"{name}.{member}", level) for member in members)


def _mistakes(file: _File) -> Iterator[Mistake]:
    for name in file.targets:
        if not _TARGET_NAME.fullmatch(name):
            yield Mistake(
                f"targets.{name:.80}", "That cannot be a name.", "Use up to 64 letters, digits, -, _ and dots."
            )
    for field in ("account", "region"):
        first: dict[str, Target] = {}
        for name, target in file.targets.items():
            upstream, value = target.upstream_name, getattr(target, field)
            if value and (other := getattr(first.setdefault(upstream, target), field)) != value:
                problem = f"It uses the address and key of the upstream {upstream}, as a target in {other:.80} does."
                yield Mistake(f"targets.{name:.80}.{field}", problem, f"Give each {field} an upstream of its own.")
    for name, judge in file.judges.items():
        if not _TARGET_NAME.fullmatch(name) or "." in name:
            yield Mistake(f"judges.{name:.80}", "That cannot be a name.", "Use up to 64 letters, digits, - and _.")
        if judge.target is not None and judge.target not in file.targets:
            yield Mistake(f"judges.{name:.80}.target", "There is no such target.", choices(judge.target, file.targets))
    for name in file.declared:
        if name not in file.targets:
            yield Mistake(f"declared.{name:.80}", "There is no such target.", choices(name, file.targets))
    required, preferred = file.capabilities.required, file.capabilities.preferred
    if required.state_owner and preferred.state_owner not in (None, required.state_owner):
        problem = f"It contradicts the required owner, {required.state_owner}."
        yield Mistake("capabilities.preferred.state_owner", problem, "Remove one of them.")
    if required.forbids_retention:
        for level, needs in (("required", required), ("preferred", preferred)):
            stored = {
                "state_owner": needs.state_owner == "provider",
                "background": needs.background,
                "recovery": bool(set(needs.recovery) - {"resend"}),
                "tools": "managed_agents" in needs.tools,
            }
            for name in filter(stored.get, stored):
                problem = "It needs the provider to keep content, which the required retention forbids."
                yield Mistake(f"capabilities.{level}.{name}", problem, "Remove it, or allow retention.")
