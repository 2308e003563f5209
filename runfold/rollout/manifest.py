"""The manifest: what a workflow needs of a provider, and the targets that it may use. See docs/guides/routing.md."""

import os
import re
import tokenize
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Final, Generic, Literal, NamedTuple, Self, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StringConstraints

from runfold.rollout.targets import Target, TargetError
from runfold.schemas.names import checked_name
from runfold.util.config_files import FileError, Mistake, Table, checked, choices, digest, file_at, read_toml

Boundary = Literal["application", "account", "provider"]
BOUNDARIES: Final[tuple[str, ...]] = get_args(Boundary)
"""Where content may come to rest, narrowest first."""

DATA_TERMS: Final = ("retention_boundary", "retention_days", "residency")

_TARGET_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_PAIR_DEFAULTS: Final[dict[str, Any]] = {"max_below_percent": 60}
"""A candidate that is as good as the stable bundle loses up to half of its pairs."""
_Value = TypeVar("_Value")


def checked_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or not text.isprintable() or " " in text:
        raise ValueError(f"{text!r:.80} is no URL. Give the https:// address of the contract or the page that says so.")
    if "@" in parts.netloc:
        raise ValueError("The URL holds a user name or a password. Take it out, since the URL is shown and logged.")
    return text


_Place = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1, max_length=64)]
_Places = Annotated[list[_Place], Field(min_length=1), BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]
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
        return {"tools.managed_agents" if name == "managed_agents" else name: value for name, value in self if value}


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


class Judge(JudgeTable):
    name: str
    version: str
    """The digest of all that decides its scores. The limits are no part of it."""
    actor: str
    """The actor of its scores: the model or the function, and the version."""
    model: str | None
    code: str = Field(repr=False)
    """The function's file as it was when the manifest was read, so that the version is that of what runs."""


class _Capabilities(Table):
    required: Needs = Needs()
    preferred: Needs = Needs()


class _File(Table):
    workflow: Annotated[str, AfterValidator(lambda name: checked_name("workflow", name))]
    stale_after_days: float = Field(default=30, strict=True, gt=0, le=3650)
    capabilities: _Capabilities = _Capabilities()
    targets: dict[str, Target] = Field(min_length=1, max_length=100)
    declared: dict[str, Declared] = {}
    """What is declared of each target. Once it is loaded, every target has an entry."""
    judges: Mapping[str, JudgeTable] = Field({}, max_length=20)


class Requirement(NamedTuple):
    fact: str
    """Such as modalities.image, background or retention_days."""
    level: str
    """Either required or preferred."""
    wanted: Any = True
    """True, or the limit."""

    def __str__(self) -> str:
        wanted = ", ".join(self.wanted) if isinstance(self.wanted, list) else self.wanted
        return self.fact if self.wanted is True else f"{self.fact} = {wanted}"


class Manifest(_File):
    path: Path
    folder: Path
    required: Needs
    preferred: Needs
    requirements: tuple[Requirement, ...]
    """One for each fact: the required ones, then the preferred, in the file's order."""
    judges: dict[str, Judge]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Loads the manifest from the file, or from the folder that holds manifest.toml."""
        document = read_toml(path := file_at(path, "manifest.toml"))
        file = checked(_File, document, path)
        if mistakes := list(_mistakes(file)):
            raise FileError(path, *mistakes)
        found = {
            "path": path.absolute(),
            "folder": path.absolute().parent,
            "requirements": tuple(_requirements(file.capabilities, document.get("capabilities", {}))),
            "declared": {name: file.declared.get(name, Declared()) for name in file.targets},
            "judges": {name: _judge(name, file, path) for name in file.judges},
        }
        return cls.model_validate(dict(file) | dict(file.capabilities) | found)

    @property
    def retention_version(self) -> str:
        """The digest of all that is wanted and declared on retention and residency. A new URL or date is no change."""
        terms = {f"{each.level} {each.fact}": each.wanted for each in self.requirements if each.fact in DATA_TERMS}
        for name, facts in self.declared.items():
            terms |= {f"{name} {fact}": each.value for fact, each in facts.by_fact().items() if fact in DATA_TERMS}
        return digest({name: sorted(set(value)) if isinstance(value, list) else value for name, value in terms.items()})

    def target(self, name: str) -> Target:
        if name not in self.targets:
            raise TargetError(f"{self.path} has no target {name!r:.80}. {choices(name, self.targets)}")
        return self.targets[name]


def _requirements(capabilities: _Capabilities, written: dict[str, Any]) -> Iterator[Requirement]:
    for level, needs in capabilities:
        for name, value in ((name, getattr(needs, name)) for name in written.get(level, ())):
            if name in (*DATA_TERMS, "latency_seconds") or value is True:
                yield Requirement(name, level, value)
            elif value:
                members = [value] if isinstance(value, str) else dict.fromkeys(value)
                yield from (Requirement(f"{name}.{member}", level) for member in members)


def _judge(name: str, file: _File, path: Path) -> Judge:
    table = file.judges[name]
    code = "" if table.function is None else _code_of(table.function, path, f"judges.{name}.function")
    target = file.targets[table.target] if table.target else None
    asked = target and [table.rubric, target.identity, target.options]
    version = digest([table.function, code, asked, table.pair, table.allow_redacted])
    given = (_PAIR_DEFAULTS if table.pair else {}) | table.model_dump(exclude_unset=True)
    actor = f"{target.model if target else table.function:.200}@{version}"
    return Judge(name=name, version=version, actor=actor, model=target.model if target else None, code=code, **given)


def _code_of(function: str, manifest: Path, field: str) -> str:
    folder, match = manifest.parent.resolve(), re.fullmatch(r"([^\0]+\.py):\w+", function)
    if not match:
        problem, remedy = f"It is {function!r:.80}.", 'Name a file and a function in it, as in "judges.py:polite".'
    elif not (path := (folder / match[1]).resolve()).is_relative_to(folder):
        problem, remedy = "Its file is outside the workflow's folder.", "Move it there."
    else:
        try:
            with tokenize.open(path) as file:  # As Python reads it, so that a BOM or CRLF makes no new version.
                return file.read()
        except (OSError, SyntaxError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "It is not UTF-8"
            problem, remedy = f"{match[1]} cannot be read: {cause}.", "Check the file."
    raise FileError(manifest, Mistake(field, problem, remedy))


def _mistakes(file: _File) -> Iterator[Mistake]:
    for name in (name for name in file.targets if not _TARGET_NAME.fullmatch(name)):
        yield Mistake(f"targets.{name:.80}", "That cannot be a name.", "Use up to 64 letters, digits, -, _ and dots.")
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
        if (judge.function is None) == (judge.rubric is None) or (judge.rubric is None) != (judge.target is None):
            remedy = "Give it either a function, or a rubric and a target."
            yield Mistake(f"judges.{name:.80}", "It is a function or a model.", remedy)
        if judge.target is not None and judge.target not in file.targets:
            yield Mistake(f"judges.{name:.80}.target", "There is no such target.", choices(judge.target, file.targets))
    for name in sorted(file.declared.keys() - file.targets.keys()):
        yield Mistake(f"declared.{name:.80}", "There is no such target.", choices(name, file.targets))
    required, preferred = file.capabilities.required, file.capabilities.preferred
    if required.state_owner and preferred.state_owner not in (None, required.state_owner):
        problem = f"It contradicts the required owner, {required.state_owner}."
        yield Mistake("capabilities.preferred.state_owner", problem, "Remove one of them.")
    for level, needs in file.capabilities if required.forbids_retention else ():
        stored = {
            "state_owner": needs.state_owner == "provider",
            "background": needs.background,
            "recovery": bool(set(needs.recovery) - {"resend"}),
            "tools": "managed_agents" in needs.tools,
        }
        for name in filter(stored.get, stored):
            problem = "It needs the provider to keep content, which the required retention forbids."
            yield Mistake(f"capabilities.{level}.{name}", problem, "Remove it, or allow retention.")
