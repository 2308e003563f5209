"""`runfold serve`."""

from typing import TYPE_CHECKING, Annotated

import typer

from runfold.cli.output import terminal
from runfold.schemas import RunfoldError

if TYPE_CHECKING:
    from runfold.upstreams import Upstreams


def serve(
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs RUNFOLD_TOKENS or RUNFOLD_OIDC.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8400,
    grace: Annotated[int, typer.Option(min=0, help="Seconds that open streams get after SIGTERM.")] = 20,
    rollout: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FOLDER_OR_WORKFLOW",
            help="Serve this workflow's callers with its bundles, and watch its candidate. Repeatable.",
        ),
    ] = None,
    scripted: Annotated[bool, typer.Option("--scripted", help="With --rollout: serve the rehearsal.")] = False,
) -> None:
    """Serve the console, the gateway, webhooks and the API, and follow background jobs.

    Point an SDK's base URL at /openai/v1, /anthropic or /gemini, and an MCP client at /mcp/NAME for a server in
    RUNFOLD_MCP. It needs runfold[server].
    """
    try:
        from runfold.server.runner import serve
    except ModuleNotFoundError as error:
        raise RunfoldError(f"The server needs {error.name}: install runfold[server].") from error

    serve(host, port, grace, _announce, rollout or (), scripted=scripted)


def _announce(
    url: str, token: str | None, upstreams: "Upstreams", mcp_servers: list[str], workflows: list[str]
) -> None:
    terminal.note(f"Serving on {url}")
    fragment = f"#token={token}" if token else ""
    terminal.note(f"  {url}/console/{fragment} is the console")
    for upstream in upstreams.values():
        terminal.note(f"  {url}/{upstream.name} -> {upstream.url}")
    for name in mcp_servers:
        terminal.note(f"  {url}/mcp/{name} is an MCP server")
    for workflow in workflows:
        terminal.note(f"  Runfold-Workflow: {workflow} is served by its rollout")
