"""Runs the server until it gets a signal to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Final

import uvicorn

from runfold import rollout, webhooks
from runfold.consumers.jobs import following
from runfold.ledger import Ledger
from runfold.producers.gateway import limits
from runfold.runtime.access import runtime_of
from runfold.server.access import Access, is_loopback, operator_token
from runfold.server.app import Server
from runfold.server.protocol import KEEP_ALIVE_S, LimitedProtocol
from runfold.settings import Settings, SettingsError
from runfold.upstreams import Upstreams

_BACKLOG: Final = 4096
_OBJECTS_PER_COLLECTION: Final = 50_000
"""At Python's 700, collections take most of the time for which parsing a large body holds the GIL."""


def serve(
    host: str,
    port: int,
    grace: float,
    announce: Callable[[str, str | None, Upstreams, list[str], list[str]], None],
    rollouts: Sequence[str] = (),
    *,
    scripted: bool = False,
) -> None:
    """Serves until SIGTERM. Open streams then get `grace` seconds, are closed on record, and the log is flushed.

    `announce` gets the address, the operator's token unless callers need others, the upstreams, the names of the
    MCP servers and the workflows of the `rollouts`, each of which is given by its folder or its workflow.
    """
    access, upstreams = Access(os.environ.get("RUNFOLD_TOKENS")), Upstreams.from_environment()
    needs_tokens = access.has_tokens or Settings.load().oidc is not None
    if not (is_loopback(host) or needs_tokens):
        raise SettingsError(
            f"{host or 'That'} is no loopback address, so callers need tokens. Set RUNFOLD_TOKENS or RUNFOLD_OIDC."
        )
    _allow_many_sockets()
    logging.getLogger("uvicorn.error").addFilter(_is_unexpected)
    with Ledger() as ledger, contextlib.ExitStack() as stack:
        if ledger.settings.replay:
            raise SettingsError("A server would keep nothing during a playback. Unset the variables that it printed.")
        token = None if needs_tokens else operator_token(ledger.settings.dir)
        served = [_rollout(ledger, upstreams, each, scripted=scripted) for each in rollouts]
        app = Server(ledger, upstreams, Access(None, token) if token else access, served)
        config = uvicorn.Config(
            app,
            http=LimitedProtocol,
            log_level="warning",
            access_log=False,  # A URL may hold a provider's key.
            server_header=False,
            date_header=False,
            proxy_headers=False,
            ws_max_size=limits.MAX_BODY_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # A client that is slow to read its replies is slow to answer a ping too.
            backlog=_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(grace),
        )
        listener, server = stack.enter_context(_listener(host, port)), uvicorn.Server(config)
        if any(name.startswith("RUNFOLD_") and "_WEBHOOK_" in name and value for name, value in os.environ.items()):
            stack.enter_context(webhooks.joining(runtime_of(ledger)))
        if any(upstream.key for upstream in upstreams.values()):
            stack.enter_context(following(runtime_of(ledger), upstreams))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn passes each on once it has stopped.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # Or each full collection would walk every imported module, while all streams wait.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        announce(url, token, upstreams, app.mcp.names if app.mcp else [], [each.workflow for each in served])
        server.run([listener])


def _rollout(ledger: Ledger, upstreams: Upstreams, given: str, *, scripted: bool) -> "rollout.Rollout":
    """A name that has no bundle is taken for a mistake. A folder's workflow may adopt its first one later."""
    clients, is_folder = rollout.Clients(ledger, upstreams=upstreams), os.path.isdir(given)
    made = rollout.Rollout(ledger, given, workflow=None if is_folder else given, clients=clients, scripted=scripted)
    if not is_folder and not made.history():
        raise SettingsError(f"--rollout {given}: that is neither a folder nor a workflow that has adopted a bundle.")
    return made


def _is_unexpected(record: logging.LogRecord) -> bool:
    """Returns whether to keep a record of uvicorn's log.

    The gateway breaks a connection off on purpose when its upstream did, and cancels streams when it stops.
    """
    is_cancellation = isinstance(record.exc_info[1] if record.exc_info else None, asyncio.CancelledError)
    return not is_cancellation and "ASGI callable returned without" not in str(record.msg)


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SettingsError(f"The server cannot listen on {host}:{port}: {error.strerror}.") from error


def _allow_many_sockets() -> None:
    """Raises the limit on open files. A stream takes two sockets, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
