"""What a batch was asked for decides whether its results, and its retries, complete it."""

import asyncio
import codecs
import contextlib
import json

import pytest

from runfold.testing import Batch, HttpError, Reply, ToolCall
from tests.consumers.jobs.test_batches import create, good, read, start, state
from tests.server.serving import serving, through


def test_a_retry_does_not_answer_an_item_that_asks_for_a_tool(ledger, provider, sdks):
    first = {"a": Reply(tool_calls=[ToolCall("f", {})]), "b": HttpError(500)}
    for items in (first, {"b": HttpError(500)}, {"b": good()}):
        read(sdks, "anthropic", start(sdks, provider, "anthropic", items))
    assert state(ledger) == ("waiting_for_tool", "tool_requested")
    provider.script(Batch({"a-2": good()}))
    with ledger.run("nightly", run_id="r"):
        read(sdks, "anthropic", create(sdks, "anthropic", ["a-2"]))
    assert state(ledger) == ("completed", None)


@pytest.mark.parametrize("way", ["sync", "async", "gateway"])
def test_the_results_must_have_the_ids_of_the_uploaded_file(ledger, provider, sdks, way):
    lines = [json.dumps({"custom_id": name, "body": {"input": "x" * 100_000}}) for name in "ab"]
    upload = {"file": codecs.BOM_UTF8 + "\r\n".join(lines).encode(), "purpose": "batch"}
    with serving(ledger, provider.url) if way == "gateway" else contextlib.nullcontext() as url:
        provider.script(Batch(dict.fromkeys("ab", good())), Batch(dict.fromkeys("az", good())))
        if way == "async":
            file = asyncio.run(sdks.async_openai.files.create(**upload))
        else:
            file = (through(url) if url else sdks).openai.files.create(**upload)
        assert upload["file"] in provider.requests[0].body
        for run_id, expected in (("ab", ("completed", None)), ("az", ("incomplete", "items_missing"))):
            clients = through(url, run=run_id) if url else sdks
            with contextlib.nullcontext() if url else ledger.run("nightly", run_id=run_id):
                batch = clients.openai.batches.create(
                    input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
                )
            read(clients, "openai", batch.id)
            assert state(ledger, run_id) == expected
