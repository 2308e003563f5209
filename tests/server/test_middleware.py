"""A FastAPI application, on a real server, whose requests are runs."""

import asyncio
import time

import httpx2
import pytest
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse

from runfold.asgi import RunMiddleware
from runfold.testing import Reply, Stall, ToolCall
from tests.server.serving import hosting


def application(ledger, sdks, **options):
    app = FastAPI()
    app.add_middleware(RunMiddleware, ledger=ledger, runs={"/chat": "support"}, **options)

    @app.get("/chat/async")
    async def streams(pause: float = 0):
        async def body():
            async for event in await sdks.start(sync=False):
                yield getattr(event, "delta", "")
            await asyncio.sleep(pause)

        return StreamingResponse(body())

    @app.get("/chat/sync")
    def streams_from_a_thread():
        return StreamingResponse(getattr(event, "delta", "") for event in sdks.start())

    @app.get("/chat/headers")
    def passes_on(request: Request):
        sdks.call()
        return request.state.run.headers()

    @app.get("/chat/broken")
    def breaks():
        sdks.call()
        raise HTTPException(503)

    @app.get("/chatter")
    def no_run():
        return "ok"

    return hosting(app)


def ended(ledger, response):
    while (view := ledger.view(response.headers["runfold-run"])) is None or view.state == "in_progress":
        time.sleep(0.02)
    return view


@pytest.mark.parametrize("route", ["async", "sync"])
def test_a_streamed_reply_is_in_the_run_to_its_end(ledger, provider, sdks, route):
    provider.script(Reply(["a", "b"]))
    with application(ledger, sdks) as url:
        view = ended(ledger, response := httpx2.get(f"{url}/chat/{route}", timeout=60))
        assert httpx2.get(f"{url}/chatter", timeout=60).json() == "ok"
    assert (response.text, view.state, view.workflow, len(ledger.runs())) == ("ab", "completed", "support", 1)


@pytest.mark.parametrize(("route", "reads"), [("async", {"cancelled", "incomplete"}), ("sync", {"incomplete"})])
def test_a_client_that_leaves_halfway(ledger, provider, sdks, route, reads):
    provider.script(Reply(["a"] * 3000, delay=0.02))
    with application(ledger, sdks) as url:
        with httpx2.stream("GET", f"{url}/chat/{route}", timeout=60) as response:
            next(response.iter_text())
        view = ended(ledger, response)
    assert view.state in reads  # By whether the task was waiting for the provider or for the client at that moment.
    assert view.reason in ("reader_cancelled", "reader_left")


def test_a_client_that_leaves_after_a_call_but_before_the_end(ledger, provider, sdks):
    provider.script(reply := Reply(["a"], stall=Stall()))
    with application(ledger, sdks) as url:
        with httpx2.stream("GET", f"{url}/chat/async?pause=60", timeout=60) as response:
            reply.stall.release()
            while not any(call.state == "completed" for run in ledger.runs() for call in ledger.view(run.run_id).calls):
                time.sleep(0.02)
        view = ended(ledger, response)
    assert (view.state, view.entries[0].error.type) == ("failed", "ResponseUnfinishedError")


def test_an_error_that_the_framework_handles_fails_the_run(ledger, provider, sdks):
    provider.script(Reply("ok"))
    with application(ledger, sdks) as url:
        assert ended(ledger, httpx2.get(f"{url}/chat/broken", timeout=60)).state == "failed"


@pytest.mark.parametrize("is_trusted", [True, False])
def test_the_run_passes_to_a_service_that_trusts_its_callers(ledger, provider, sdks, is_trusted):
    provider.script(Reply("ok"))
    with application(ledger, sdks, trust_headers=is_trusted) as url:
        with ledger.run("front", run_id="r é", tenant="acme", consequential=True) as run:
            passed = httpx2.get(f"{url}/chat/headers", headers=run.headers(), timeout=60).json()
        malformed = httpx2.get(f"{url}/chat/none", headers={"runfold-run": "%00"}, timeout=60)
    own = {"Runfold-Workflow": "support", "Runfold-Order": passed["Runfold-Order"]}
    assert (passed == run.headers() | own) is is_trusted
    assert (run._entered.id in passed["Runfold-Order"]) is is_trusted
    assert (len(ledger.wait("r é").calls), malformed.status_code) == ((1, 400) if is_trusted else (0, 404))


def test_an_answer_through_an_output_tool_does_not_hide_an_unfinished_response(ledger, provider, sdks):
    provider.script(Reply(tool_calls=[ToolCall("Answer")]))

    async def never_responds(scope, receive, send):
        sdks.call()

    app = RunMiddleware(never_responds, ledger, lambda _: {"workflow": "w", "run_id": "r", "output_tools": "Answer"})
    asyncio.run(app({"type": "http"}, None, None))
    assert ledger.wait("r").state == "failed"
