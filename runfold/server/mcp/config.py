"""The file in RUNFOLD_MCP: which servers are fronted, and the contracts of their tools."""

import concurrent.futures
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Final

from pydantic import BeforeValidator, Field

from runfold.util.config_files import FileError, Mistake, Table, checked, read_toml
from runfold.workflows.contracts import ToolContract
from runfold.workflows.errors import WorkflowError
from runfold.workflows.invocation import in_thread
from runfold.workflows.mcp import McpTools, Read, Write, mcp_tools

_LISTING_WAIT_S: Final = 10.0
_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_VARIABLE: Final = re.compile(r"\$(\$?)\{(\w+)\}", re.ASCII)


def _as_table(reads: Any) -> Any:
    if isinstance(reads, list) and all(isinstance(each, str) for each in reads):
        return {name: {} for name in reads}
    if not isinstance(reads, dict):
        raise ValueError(f"It is {reads!r:.80}. Write a list of names, or a table for each tool.")
    return reads


class _Server(Table):
    command: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    reads: Annotated[dict[str, Read], BeforeValidator(_as_table)] = {}
    writes: dict[str, Write] = {}


class _File(Table):
    servers: dict[str, _Server] = Field(min_length=1)


def load_servers(path: Path, environment: Mapping[str, str] = os.environ) -> dict[str, McpTools]:
    """Returns the tools of each server, by its name, and connects to none. Raises FileError."""
    servers: dict[str, McpTools] = {}
    declared_by: dict[str, str] = {}
    for name, server in checked(_File, read_toml(path), path).servers.items():
        field = f"servers.{name}"
        if mistakes := list(_mistakes(name, server, environment)):
            raise FileError(path, *mistakes)
        try:
            servers[name] = _tools_of(server, path.parent, environment)
        except WorkflowError as error:
            raise FileError(path, Mistake(field, str(error), "")) from None
        for tool in servers[name]:
            if (other := declared_by.setdefault(tool.__name__, field)) != field:
                problem = f"{other} has a tool {tool.__name__} too, and policies and operations go by a tool's name."
                raise FileError(path, Mistake(field, problem, "Give one of them another `name`."))
    return servers


def check_against_servers(path: Path, servers: Mapping[str, McpTools]) -> None:
    """Raises FileError if the file does not fit a server's tools. One that is down or slow is checked when used."""
    listings = {name: in_thread(tools.refresh) for name, tools in servers.items()}
    concurrent.futures.wait(listings.values(), _LISTING_WAIT_S)
    errors = {name: each.exception() for name, each in listings.items() if each.done()}
    if unfit := {name: error for name, error in errors.items() if isinstance(error, WorkflowError)}:
        for tools in servers.values():
            tools.close()
        raise FileError(path, *(Mistake(f"servers.{name}", str(error), "") for name, error in unfit.items()))


def _tools_of(server: _Server, folder: Path, environment: Mapping[str, str]) -> McpTools:
    def expanded(text: str) -> str:
        return _VARIABLE.sub(lambda match: match[0][1:] if match[1] else environment[match[2]].strip(), text)

    return mcp_tools(
        expanded(server.url) or list(map(expanded, server.command)),
        reads=server.reads,
        writes=server.writes,
        headers={name: expanded(value) for name, value in server.headers.items()},
        env={name: expanded(value) for name, value in server.env.items()},
        cwd=None if server.url else folder / expanded(server.cwd),
        raw=True,
    )


def _mistakes(name: str, server: _Server, environment: Mapping[str, str]) -> Iterator[Mistake]:
    field = f"servers.{name}"
    if not _NAME.fullmatch(name):
        yield Mistake(field, "The name is part of a URL.", "Use up to 64 letters, digits, _ and -.")
    if bool(server.command) == bool(server.url):
        yield Mistake(field, "A server has either a `command` or a `url`.", "Give exactly one.")
    else:
        for key in filter(lambda key: getattr(server, key), ("env", "cwd") if server.url else ("headers",)):
            yield Mistake(f"{field}.{key}", f"It is not for a {'url' if server.url else 'command'}.", "Remove it.")
    texts = [("url", server.url), ("cwd", server.cwd), *(("command", each) for each in server.command)]
    texts += [(f"{table}.{key}", text) for table in ("env", "headers") for key, text in getattr(server, table).items()]
    for key, text in texts:
        for escape, variable in _VARIABLE.findall(text):
            if not (escape or environment.get(variable, "").strip()):
                yield Mistake(f"{field}.{key}", f"The environment variable {variable} is not set.", "Set it.")
    for table, declared in (("reads", server.reads), ("writes", server.writes)):
        for tool, terms in declared.items():
            if fault := _fault_in(terms):
                yield Mistake(f"{field}.{table}.{tool}", fault, "")


def _fault_in(terms: Read) -> str | None:
    """Returns what would be wrong with the contract whatever the server's schema, so that it is known at the start."""
    options = terms.model_dump(include={"version", "timeout", "attempts", "max_output", "settle"})
    if isinstance(terms, Write):
        options |= {"key": bool if terms.key else None, "reconcile": bool if terms.checks else None}
    try:
        ToolContract(lambda: None, access="write" if "key" in options else "read", name=terms.name or "_", **options)
    except WorkflowError as error:
        fault = str(error).partition(": ")[2]
        return fault[:1].upper() + fault[1:]
    return None
