"""Bundles: all that decides what a model is sent and how its reply is read, in layers that each have a version."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator
from referencing.jsonschema import DRAFT202012

from runfold.producers.adapters.registry import APIS, portable_form
from runfold.producers.adapters.wire.shapes import dig
from runfold.rollout.corpus.loader import Corpus, read_settings
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import Capability, Request, ToolSpec
from runfold.rollout.portable.request import Parameters, Schema, ToolName, parsed, with_conversation
from runfold.rollout.targets import Target
from runfold.schemas import Api, RunfoldError
from runfold.util.config_files import FileError, Mistake, Table, checked, choices, digest, read_toml
from runfold.workflows.guard import contracts_of

LAYERS: Final = ("adapter", "model", "instructions", "rendering", "tools", "fixtures")
NO_FIXTURES: Final = "none"
MAX_BUNDLE_CHARS: Final = 80_000
"""The limit of its JSON. A bundle must fit in one record of the control log, from which a rollback restores it."""

APPLICATION: Final = "{application}"
"""Stands, in a bundle's instructions, for those that the application gave."""

_SLOT: Final = "{instructions}"
_WORDING: Final = ("description", "title", "examples", "$comment")
_NO_ARGUMENTS: Final[dict[str, JsonValue]] = {"type": "object", "properties": {}, "additionalProperties": False}
PORTABLE_APIS: Final = [api.value for api in Api if APIS[api].portable]
_RENDERED_FOR: Final = (*sorted({api.partition(".")[0] for api in PORTABLE_APIS}), *PORTABLE_APIS)


class BundleError(RunfoldError, ValueError):
    """The application's tools are not the bundle's."""


class Rendering(Table):
    """How the instructions are put to one provider."""

    template: str = _SLOT
    options: dict[str, JsonValue] = {}
    """Arguments of the SDK's method, passed on as they are."""

    @field_validator("template")
    @classmethod
    def _has_instructions_slot(cls, template: str) -> str:
        if _SLOT not in template:
            raise ValueError(f"It leaves the instructions out. Put {_SLOT} where they belong.")
        return template


class ToolSchema(Table):
    description: str = ""
    parameters: Annotated[Parameters, BeforeValidator(parsed)] = _NO_ARGUMENTS
    version: str = "1"
    """The version of the tool's contract."""


class _Contents(Table):
    instructions: str = ""
    output_schema: Annotated[Schema, BeforeValidator(parsed)] | None = None
    max_output_tokens: int | None = Field(None, gt=0, strict=True)
    rendering: dict[str, Rendering] = {}
    """The renderings by provider or by API. An API's outranks its provider's."""
    tools: dict[ToolName, ToolSchema] = {}
    capabilities: tuple[Capability, ...] = ()
    """The capabilities that every request uses."""
    reads: tuple[ToolName, ...] = ()
    """The tools that are not guarded and only read, with those that the corpus says do. It is part of no layer."""

    @field_validator("rendering")
    @classmethod
    def _for_known_providers(cls, rendering: dict[str, Rendering]) -> dict[str, Rendering]:
        for name in rendering.keys() - _RENDERED_FOR:
            raise ValueError(f"There is no provider or API {name!r:.60}. {choices(name, _RENDERED_FOR)}")
        return rendering


class _File(_Contents):
    target: str
    fixtures: str | None = Field(None, min_length=1, max_length=64)
    """The version of the corpus. By default that of the corpus in the workflow's folder."""


class Bundle(_Contents):
    """A target with its instructions, tools and output schema. It needs no file once it is loaded."""

    format: Literal[1] = 1
    name: str
    workflow: str
    target_name: str
    target: Target
    adapters: dict[str, str]
    """The revision of every API's adapter, so that a move to another API is told from an upgrade."""
    fixtures: str

    @classmethod
    def load(cls, path: Path, manifest: Manifest) -> Self:
        file = checked(_File, read_toml(path), path)
        if file.target not in manifest.targets:
            problem = f"The manifest has no target {file.target!r:.60}."
            raise FileError(path, Mistake("target", problem, choices(file.target, manifest.targets)))
        fixtures, reads = file.fixtures, set(file.reads)
        if (home := manifest.folder / "corpus").is_dir():
            reads |= {name for name, tool in read_settings(home).tools.items() if tool.access == "read"}
            fixtures = fixtures or Corpus.load(home).version
        found = {
            "name": path.stem,
            "workflow": manifest.workflow,
            "target_name": file.target,
            "target": manifest.targets[file.target],
            "adapters": {api: APIS[api].revision for api in PORTABLE_APIS},
            "fixtures": fixtures or NO_FIXTURES,
            "reads": sorted(reads),
        }
        bundle = cls.model_validate(dict(file) | found)
        if len(bundle.model_dump_json()) > MAX_BUNDLE_CHARS:
            problem = f"It comes to over {MAX_BUNDLE_CHARS:,} characters of JSON."
            raise FileError(path, Mistake("", problem, "Send long reference text as a document in the messages."))
        return bundle

    @classmethod
    def named(cls, manifest: Manifest, name: str) -> Self:
        """Loads the bundle from bundles/NAME.toml in the workflow's folder."""
        folder = manifest.folder / "bundles"
        paths = {path.stem: path for path in sorted(folder.glob("*.toml"))}
        if name not in paths:
            remedy = choices(name, paths) if paths else "Write one there, as NAME.toml."
            raise FileError(folder, Mistake("", f"There is no bundle {name!r:.60}.", remedy))
        return cls.load(paths[name], manifest)

    @staticmethod
    def path_of(manifest: Manifest, name: str) -> Path:
        return manifest.folder / "bundles" / f"{name}.toml"

    def as_logged(self) -> dict[str, Any]:
        """Returns the fields by which an event of the control log holds it."""
        return {"version": self.version, "bundle": self.model_dump(mode="json")}

    @property
    def layers(self) -> dict[str, str]:
        target, plain = self.target, self.model_dump(mode="json")
        options, contract, tools = _options_by_layer(target)
        return {
            "adapter": f"{target.api}@{self.adapters[target.api]}",
            "model": f"{target.model}@{digest([target.identity, options])}",
            "instructions": digest([self.instructions, self.output_schema, self.max_output_tokens, *contract]),
            "rendering": digest(plain["rendering"]),
            "tools": digest([plain["tools"], sorted(set(self.capabilities)), *tools]),
            "fixtures": self.fixtures,
        }

    @property
    def version(self) -> str:
        """The digest of the bundle's layers. Its name is no part of it."""
        return digest(self.layers)

    @property
    def labels(self) -> dict[str, str]:
        """The labels that name the bundle and its layers, for `ledger.run(labels=...)`."""
        layers = {f"bundle.{layer}": version for layer, version in self.layers.items()}
        return {"bundle": self.name, "bundle.version": self.version, **layers}

    def changed_from(self, other: "Bundle") -> list[str]:
        """Returns the layers that differ. Another API brings its own adapter, as part of the change of model."""
        api, ours, theirs = self.target.api, self.layers, other.layers
        ours["adapter"], theirs["adapter"] = self.adapters[api], other.adapters.get(api, self.adapters[api])
        return [layer for layer in LAYERS if ours[layer] != theirs[layer]]

    @property
    def own_rendering(self) -> Rendering:
        """The rendering for the bundle's own target."""
        return self.rendering.get(self.target.api) or self.rendering.get(self.target.provider) or Rendering()

    def instructions_for(self, application: str | None) -> str | None:
        """Returns what the model is told, given the application's instructions. A bundle with none keeps those."""
        instructions = (self.instructions or APPLICATION).replace(APPLICATION, application or "")
        return self.own_rendering.template.replace(_SLOT, instructions) or None

    def request(
        self, messages: Any = (), *, instructions: str | None = None, capabilities: Iterable[Capability | str] = ()
    ) -> Request:
        """Returns the bundle's request. `instructions` are the application's, and `capabilities` add to its own."""
        options = self.own_rendering.options
        fields = self.model_dump(include={"output_schema", "max_output_tokens"}) | {
            "instructions": instructions,
            "messages": messages,
            "tools": [{"name": name, **tool.model_dump(exclude={"version"})} for name, tool in self.tools.items()],
            "capabilities": {*self.capabilities, *capabilities},
            "options": {self.target.api: options} if options else {},
        }
        return Request.model_validate(with_conversation(fields, self.instructions_for))

    def with_tools(self, tools: Mapping[str, ToolSchema]) -> Self:
        """Returns the version that offers these tools. No request shows a contract's version, so those stay."""
        kept = {name: self.tools.get(name, ToolSchema()).version for name in tools}
        offered = {name: tool.model_copy(update={"version": kept[name]}) for name, tool in tools.items()}
        return self.model_copy(update={"tools": offered})

    def check_tools(self, tools: Iterable[Callable[..., Any]]) -> Self:
        """Returns the bundle in the wording of these guarded tools. Raises BundleError if they differ in more."""
        actual = schemas_of(tools := tuple(tools))
        if shape_of(actual) != shape_of(self.tools):
            changes = " ".join(tool_changes(self.tools, actual))
            raise BundleError(f"The tools are not those of {self.name}. {changes} See: runfold rollout write-tools")
        for name, contract in contracts_of(tools).items():  # What follows a + is a digest of the schema.
            if (version := contract.version.partition("+")[0]) != self.tools[name].version.partition("+")[0]:
                raise BundleError(f"tools.{name}.version differs in {self.name}. The application's is {version!r}.")
        return self.with_tools(actual)


def schemas_of(tools: Iterable[Callable[..., Any] | ToolSpec]) -> dict[str, ToolSchema]:
    """Returns what the model is offered of guarded tools, or of a request's. They were checked when they were made."""
    schemas = {}
    for tool in tools:
        if (spec := tool if isinstance(tool, ToolSpec) else getattr(tool, "contract", None)) is None:
            raise BundleError(f"{getattr(tool, '__name__', tool)} is no guarded tool. Decorate it with @tool.")
        parameters = spec.parameters if isinstance(spec, ToolSpec) else spec.signature.schema
        schemas[spec.name] = ToolSchema.model_construct(description=spec.description, parameters=parameters)
    return schemas


def shape_of(tools: Mapping[str, ToolSchema]) -> str:
    """Returns a digest of the tools' names and schemas, without their wording."""
    schemas = {name: copy.deepcopy(tool.parameters) for name, tool in tools.items()}
    waiting: list[Any] = list(schemas.values())
    for schema in (each for each in waiting if isinstance(each, dict)):
        for keyword in _WORDING:
            schema.pop(keyword, None)
        if isinstance(schema.get("required"), list):
            schema["required"].sort(key=str)
        with contextlib.suppress(AttributeError, TypeError):  # A caller's schema may be malformed.
            waiting += DRAFT202012.subresources_of(schema)
    return digest(schemas)


def tool_changes(before: Mapping[str, ToolSchema], after: Mapping[str, ToolSchema]) -> Iterator[str]:
    for name in sorted({*before, *after}):
        if name not in before or name not in after:
            yield f"The tool {name} is {'new' if name in after else 'gone'}."
        elif shape_of({name: before[name]}) != shape_of({name: after[name]}):
            yield f"The schema of {name} has changed."
        elif (before[name].description, before[name].parameters) != (after[name].description, after[name].parameters):
            yield f"The wording of {name} has changed."


def _options_by_layer(target: Target) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """Splits a target's options into those of the model, the instructions and the tools.

    Instructions, a schema or tools among a target's options would otherwise pass for a change of model.
    """
    form = portable_form(target.api)
    rest = copy.deepcopy(form.normalized(target.options))

    def taken(paths: Iterable[str]) -> Iterator[Any]:
        for *way, key in (path.split(".") for path in paths):
            if isinstance(table := dig(rest, *way), dict) and key in table:
                yield table.pop(key)
                if way and not table:
                    del dig(rest, *way[:-1])[way[-1]]

    contract = list(taken(path for path, field in form.reserved.items() if field in ("instructions", "output_schema")))
    return rest, contract, list(taken([form.tools_at, "mcp_servers"]))
