"""A real server on a free port, in a thread or in a process of its own."""

import contextlib
import os
import re
import socket
import subprocess
import threading

import anthropic
import httpx2
import openai
import uvicorn
from google import genai

from runfold.server.access import Access
from runfold.server.app import Server
from runfold.server.protocol import KEEP_ALIVE_S, LimitedProtocol
from runfold.upstreams import Upstreams
from tests.forked import COMMAND, Forked
from tests.sdks import KEY, Sdks

LOCAL_TOKEN = "the-local-operators-token"


def upstream_variables(url):
    """Every upstream is the given one, so that no test can reach a real provider."""
    return {f"RUNFOLD_{name}_URL": url for name in ("OPENAI", "ANTHROPIC", "GEMINI", "UPSTREAM_LOCAL_LLM")}


@contextlib.contextmanager
def hosting(app):
    config = uvicorn.Config(
        app,
        http=LimitedProtocol,
        log_level="critical",
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,  # At uvicorn's 5 s, which is the clients' too, it could close as one reuses.
        timeout_graceful_shutdown=1,
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def serving(ledger, upstream_url, tokens=None):
    return hosting(
        Server(ledger, Upstreams.from_environment(upstream_variables(upstream_url)), Access(tokens, LOCAL_TOKEN))
    )


@contextlib.contextmanager
def server_process(upstream_url, *arguments, start=Forked, **variables):
    command = [COMMAND, "serve", "--port", "0", *arguments]
    environment = os.environ | upstream_variables(upstream_url) | variables
    with start(*command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.first_line = process.stderr.readline()
            while "RUNFOLD_MCP" in variables and process.first_line and "Serving on" not in process.first_line:
                process.first_line = process.stderr.readline()  # A stdio server has started first, and shares it.
            process.url = (re.findall(r"Serving on (\S+)", process.first_line) or [None])[0]
            yield process
        finally:
            process.kill()


def client_of(url, token=LOCAL_TOKEN, **headers):
    named = {
        f"Runfold-{name.title()}": value for name, value in (headers | {"token": token}).items() if value is not None
    }
    return httpx2.Client(base_url=url, headers=named, timeout=60)


def through(url, **headers):
    """The official SDKs, untapped, with nothing changed but their base URL and headers."""
    sdks, named = Sdks(None, url), {f"Runfold-{name.title()}": value for name, value in headers.items()}
    sdks.openai = openai.OpenAI(api_key=KEY, base_url=url + "/openai/v1", default_headers=named)
    sdks.anthropic = anthropic.Anthropic(api_key=KEY, base_url=url + "/anthropic", default_headers=named)
    sdks.gemini = genai.Client(api_key=KEY, http_options={"base_url": url + "/gemini", "headers": named})
    return sdks
