"""Finds the SDK client that is opening a WebSocket. Every use of the SDKs' private parts for that is here.

The SDKs open sockets past their HTTP clients, in a dozen lazily imported places that differ by version. Each is a
method of an object that holds the client, so the stack names it.
"""

import itertools
import sys
import traceback
from typing import Any, Final, NamedTuple

from runfold.producers.tap import _genai
from runfold.producers.tap.http_libraries import transport_for

_MAX_FRAMES: Final = 16


class Owner(NamedTuple):
    transport: Any
    """The one through which the client sends its HTTP requests, if it names one."""


def owner_of_new_socket() -> Owner | None:
    """Returns None unless the caller runs inside OpenAI's or Google's SDK. Anthropic's opens no socket."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_FRAMES):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("openai."):
            held = getattr(frame.f_locals.get("self"), "__dict__", {})
            if client := next((held[name] for name in held if name.endswith("Manager__client")), None):
                return Owner(transport_for(client._client, client.base_url))
        elif module.startswith("google.genai.") and (options := _genai.options_held_by(frame.f_locals.get("self"))):
            if options.httpx_async_client is not None:
                client = options.httpx_async_client
                return Owner(transport_for(client, type(client.base_url)(options.base_url or "")))
            return Owner((options.async_client_args or {}).get("transport"))
    return None


def rebind_sync_connect(original: Any, wrapper: Any) -> None:
    """Replaces the `connect` that OpenAI's SDK keeps, with websockets before 17.1, once it has opened a socket."""
    module: Any = sys.modules.get("openai.lib._websocket")
    if getattr(module, "_open_sync", None) is original:
        module._open_sync = wrapper
