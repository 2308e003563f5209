"""What is accepted, what is refused, and what reaches the log."""

import asyncio
import base64
import json
import os
import random
import socket
import subprocess
import threading

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI

from runfold import Ledger
from runfold.producers.webhooks import receiver as receiving
from runfold.producers.webhooks.receiver import MAX_BODY_BYTES
from runfold.schemas import RunfoldError
from runfold.webhooks import receiver
from tests.forked import Forked
from tests.producers.webhooks.sending import OTHER_SECRET, SECRET, body_of, in_log, post, post_all, signed

BODY = body_of()


def test_a_delivery_is_in_the_log_as_it_came_when_it_is_acknowledged(app, ledger):
    body = b'\xef\xbb\xbf{ "type":"response.completed",\r\n"data": {"id": "resp_1"}, "note": "\xc3\xa9"}'
    headers = signed(body)
    record_job(ledger)
    assert post(app, body, headers).status_code == 200
    [delivery] = in_log(ledger)
    assert (delivery.body, delivery.redacted) == (body, False)
    assert delivery.sent_at == int(headers["webhook-timestamp"]) * 10**6
    said = delivery.webhook
    assert (said.provider, said.id, said.type, said.object_id) == ("openai", "wh_1", "response.completed", "resp_1")


def test_bad_requests_get_a_4xx_and_leave_nothing(app, ledger):
    good, large = signed(BODY), b" " * (MAX_BODY_BYTES + 1)
    cases = {
        "changed byte": (BODY.replace(b"resp_1", b"resp_2"), good, 401),
        "added newline": (BODY + b"\n", good, 401),
        "another id": (BODY, good | {"webhook-id": "wh_2"}, 401),
        "another time": (BODY, good | {"webhook-timestamp": str(int(good["webhook-timestamp"]) - 1)}, 401),
        "another secret": (BODY, signed(BODY, secret=OTHER_SECRET), 401),
        "v1a without keys": (BODY, good | {"webhook-signature": "v1a," + base64.b64encode(bytes(64)).decode()}, 401),
        "old": (BODY, signed(BODY, age=301), 400),
        "ahead": (BODY, signed(BODY, age=-600), 400),
        "oversized": (large, signed(large), 413),
        "two ids": (BODY, [*good.items(), ("webhook-id", "wh_2")], 400),
        "many signatures": (BODY, good | {"webhook-signature": " ".join([good["webhook-signature"]] * 17)}, 400),
    }
    for name, value in good.items():
        cases[f"no {name}"] = (BODY, {other: good[other] for other in good.keys() - {name}}, 400)
        for bad in (b"", value.encode() + "é".encode(), b"\xff\xfe", b"a\0b", b"9" * 5000):
            cases[f"{name} {bad[:20]}"] = (BODY, good | {name: bad}, 400)
    for bad in ("nan", "inf", "-1", "1e9", "1_000", "١٢٣".encode(), good["webhook-timestamp"] + ".0"):
        cases[f"time {bad}"] = (BODY, good | {"webhook-timestamp": bad}, 400)
    for bad in ("v1", "v1,", ",", "v1,!!!", "v1,AAAA", good["webhook-signature"].replace("v1,", "v9,")):
        cases[f"signature {bad}"] = (BODY, good | {"webhook-signature": bad}, 400)

    replies = post_all(app, [case[:2] for case in cases.values()])

    assert {name: reply.status_code for name, reply in zip(cases, replies, strict=True)} == {
        name: case[2] for name, case in cases.items()
    }
    assert in_log(ledger) == []
    assert post(app, BODY, good).status_code == post(app, large[1:]).status_code == 200


def test_no_damage_to_a_request_gets_it_in_or_causes_a_5xx(app, ledger):
    rng, requests = random.Random(6), []
    for _ in range(300):
        parts = {"body": BODY} | {name: value.encode() for name, value in signed(BODY).items()}
        name = rng.choice(sorted(parts))
        place = rng.randrange(len(parts[name]) - 2)  # The end of base64 has bits to spare.
        flipped = parts[name][place] ^ 1 << rng.randrange(8)
        parts[name] = parts[name][:place] + bytes([flipped]) + parts[name][place + 1 :]
        requests.append((parts.pop("body"), parts))
    assert {reply.status_code for reply in post_all(app, requests)} == {400, 401}
    assert in_log(ledger) == []


@pytest.mark.parametrize(("ending", "status"), [("leaves", 400), ("stalls", 408), ("never", 413)])
def test_a_body_that_does_not_end_is_given_up(app, ledger, monkeypatch, ending, status):
    monkeypatch.setattr(receiving, "BODY_TIMEOUT_S", 0.01 if ending == "stalls" else 30)
    headers, sent = [(name.encode(), value.encode()) for name, value in signed(BODY).items()], []
    first = [{"type": "http.request", "body": BODY, "more_body": True}]

    async def receive():
        if first or ending == "never":
            return first[0] if ending == "never" else first.pop()
        return {"type": "http.disconnect"} if ending == "leaves" else await asyncio.Future()

    async def send(message):
        sent.append(message)

    asyncio.run(app({"type": "http", "method": "POST", "path": "/openai", "headers": headers}, receive, send))
    assert (sent[0]["status"], in_log(ledger)) == (status, [])


def test_it_mounts_in_an_application_and_a_provider_without_a_secret_is_absent(ledger):
    api = FastAPI()
    api.mount("/webhooks", ledger.webhooks())
    server = uvicorn.Server(uvicorn.Config(api, log_config=None, timeout_keep_alive=600))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/webhooks"
            with httpx2.Client(base_url=url, headers=signed(BODY), timeout=60) as client:
                paths = ("/openai", "/openai/", "/anthropic", "/gemini", "/")
                assert [client.post(path, content=BODY).status_code for path in paths] == [200, 200, 404, 404, 404]
                assert client.get("/openai").status_code == 405
                assert client.post("/openai", content=BODY, headers={"webhook-id": "é".encode()}).status_code == 400
        finally:
            server.should_exit = True
            thread.join()
    assert len(in_log(ledger)) == 2


def test_secrets_rotate_and_belong_to_one_provider(ledger, monkeypatch):
    monkeypatch.setenv("RUNFOLD_ANTHROPIC_WEBHOOK_SECRET", f"\ufeff{OTHER_SECRET.rstrip('=')}, {SECRET}\r\n")
    app = ledger.webhooks()
    body = json.dumps({"type": "event", "data": {"type": "session.idled", "id": "old", "session_id": "s1"}}).encode()
    old, new = signed(body), signed(body, secret=OTHER_SECRET)
    both = old | {"webhook-signature": f"v2,future {signed(b'other')['webhook-signature']} {old['webhook-signature']}"}
    assert [post(app, body, each, "/anthropic").status_code for each in (old, new, both)] == [200, 200, 200]
    assert post(app, body, new, "/openai").status_code == 401
    assert {(each.webhook.type, each.webhook.object_id) for each in in_log(ledger)} == {("session.idled", "s1")}


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("OPENAI_WEBHOOK_SECRET", "whsec_c2hvcnQ=", "too short: it decodes to 5 bytes"),
        ("OPENAI_WEBHOOK_SECRET", "whsec_!!not-base64!!", "malformed"),
        ("OPENAI_WEBHOOK_SECRET", f'"{SECRET}"', "malformed.*without quotes"),
        ("OPENAI_WEBHOOK_SECRET", " , ", "only blanks"),
        ("ANTHROPIC_WEBHOOK_SECRET", "hunter2hunter2hunter2hunter2", "malformed"),
        ("GEMINI_WEBHOOK_SECRET", f"{SECRET},whsec_ééééé", "malformed"),
        ("GEMINI_WEBHOOK_PUBLIC_KEY", SECRET, "malformed.*32 bytes"),
        ("GEMINI_WEBHOOK_JWKS_URL", "http://keys.invalid/jwks.json", "must be an https URL"),
        ("GEMINI_WEBHOOK_JWKS_URL", "keys.json", "must be an https URL"),
    ],
)
def test_a_bad_setting_stops_start_up_and_is_not_repeated(ledger, monkeypatch, name, value, cause):
    monkeypatch.setenv(f"RUNFOLD_{name}", value)
    with pytest.raises(RunfoldError, match=f"RUNFOLD_{name} .*{cause}") as raised:
        ledger.webhooks()
    assert value[-8:] not in str(raised.value)


def test_a_log_that_fails_gets_a_503_until_it_works(app, ledger):
    (obstacle := ledger.settings.dir / "webhooks.db").mkdir(parents=True)
    reply = post(app, BODY)
    assert (reply.status_code, str(obstacle) in reply.text) == (503, False)
    obstacle.rmdir()
    assert post(app, BODY).status_code == 200
    ledger.close()
    assert post(app, BODY).status_code == 503
    assert len(in_log(ledger)) == 1


def test_a_broker_that_does_not_answer_gets_a_503():
    silent = socket.create_server(("127.0.0.1", 0))
    with silent, Ledger(kafka=f"127.0.0.1:{silent.getsockname()[1]}", log_timeout=0.2) as ledger:
        assert post(receiver(ledger._runtime), BODY).status_code == 503


def fail(text):
    raise ValueError(text)


@pytest.mark.parametrize(
    ("options", "metadata"),
    [
        ({"capture": "metadata"}, None),
        ({"redact": lambda text: text.replace("ann@example.com", "[email]")}, {"user": "[email]"}),
        ({"redact": fail}, None),
    ],
)
def test_user_metadata_follows_capture_and_redaction(options, metadata):
    body = body_of(user_metadata={"user": "ann@example.com"}).replace(b"@", b"\\u0040")
    with Ledger(**options) as ledger:
        record_job(ledger)
        assert post(ledger.webhooks(), body).status_code == 200
        [delivery] = in_log(ledger)
    assert (delivery.body and json.loads(delivery.body)["user_metadata"]) == metadata
    assert (delivery.webhook.object_id, delivery.redacted) == ("resp_1", "redact" in options)


def record_job(ledger, **options):
    with ledger.run("jobs", **options) as run:
        run.ingest(b'{"id": "resp_1", "object": "response", "status": "queued", "output": []}', api="openai.responses")
    ledger.wait(run.run_id)


@pytest.mark.parametrize("terms", ["metadata", "redacted", "no run", "full"])
def test_a_body_keeps_more_than_its_envelope_only_if_its_run_allows(app, ledger, terms):
    with Ledger(redact=str.upper if terms == "redacted" else None) as application:
        if terms != "no run":
            record_job(application, capture="metadata" if terms == "metadata" else "full")
    post(app, body := body_of(user_metadata={"user": "ann@example.com"}))
    [delivery] = in_log(ledger)
    assert (json.loads(delivery.body), delivery.redacted) == (
        json.loads(body if terms == "full" else BODY),
        terms != "full",
    )


def test_an_api_key_in_a_body_is_masked(app, ledger):
    record_job(ledger)
    post(app, body_of(user_metadata={"key": "sk-" + "a1" * 20}))
    [delivery] = in_log(ledger)
    assert (b"a1a1" in delivery.body, delivery.redacted) == (False, True)


FORKING = """
import os, signal, warnings
warnings.simplefilter("ignore")
from runfold import Ledger
from tests.producers.webhooks.sending import deliver
app = Ledger().webhooks()
deliver(app, "before")
if not (child := os.fork()):
    deliver(app, "child")
    os.kill(os.getpid(), signal.SIGKILL)
os.waitpid(child, 0)
deliver(app, "after")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_forked_server_receives_and_kill_9_loses_nothing_acknowledged(ledger, pytestconfig):
    with Forked(FORKING, cwd=pytestconfig.rootpath, stderr=subprocess.PIPE, text=True) as server:
        assert (server.stderr.read(), server.wait()) == ("", 0)
    assert [each.webhook.id for each in in_log(ledger)] == ["before", "child", "after"]
