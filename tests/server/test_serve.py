"""`runfold serve` as a whole: a background job through the gateway, its webhook, and its cancellation."""

import base64
import json
import time
from datetime import UTC, datetime

from standardwebhooks import Webhook

from runfold.testing import Reply
from tests.forked import new_interpreter
from tests.server.serving import client_of, server_process

SECRET = "whsec_" + base64.b64encode(b"0123456789abcdefghijklmnopqrstuv").decode()
OPERATOR, WRITER = "o" * 20, "w" * 20
VARIABLES = {
    "RUNFOLD_OPENAI_WEBHOOK_SECRET": SECRET,
    "RUNFOLD_OPENAI_API_KEY": "the-followers-key",
    "RUNFOLD_TOKENS": f"{OPERATOR}:operator,{WRITER}:writer",
}


def signed(body):
    now = datetime.now(UTC)
    signature = Webhook(SECRET).sign("wh_1", now, body)
    return {"webhook-id": "wh_1", "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}


def test_jobs_are_followed_joined_and_cancelled(provider):
    def reply(request):
        if request.path.endswith("/cancel"):
            return Reply(stop="cancelled", usage=None)
        if request.method == "GET" and request.object_id == "resp_done":
            return Reply("Done")
        return Reply(stop="queued", usage=None, id=request.object_id or request.json["input"])

    provider.responder = reply
    with server_process(provider.url, start=new_interpreter, **VARIABLES) as server:
        operator = client_of(server.url, token=OPERATOR)
        for name in ("done", "long"):
            job = {"model": "m", "input": f"resp_{name}", "background": True}
            client_of(server.url, token=WRITER, run=name).post("/openai/v1/responses", json=job)
        body = json.dumps({"id": "evt_1", "type": "response.completed", "created_at": 1, "data": {"id": "resp_done"}})
        assert client_of(server.url).post("/webhooks/openai", content=body, headers=signed(body)).status_code == 200
        while (done := operator.get("/api/runs/done").json())["state"] != "completed" or not done["webhooks"]:
            time.sleep(0.1)

        assert client_of(server.url, token=WRITER).post("/api/runs/long/cancel", json={}).status_code == 403
        (report,) = operator.post("/api/runs/long/cancel", json={"reason": "Withdrawn."}).json()
        assert (report["state"], operator.get("/api/runs/long").json()["state"]) == ("cancelled", "cancelled")
    assert (done["calls"][0]["text"], done["input_tokens"]) == ("Done", 10)


def test_a_short_webhook_secret_stops_start_up(provider):
    with server_process(provider.url, RUNFOLD_OPENAI_WEBHOOK_SECRET="whsec_YWJj") as server:
        assert server.wait() == 1
    assert "RUNFOLD_OPENAI_WEBHOOK_SECRET" in server.first_line
