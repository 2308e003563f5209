"""The API beneath the console, embedded and on Kafka with PostgreSQL."""

import contextlib
import json

import pytest

from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.examples.refunds.workflow import POLICY
from runfold.schemas import Api
from runfold.server import pages
from runfold.testing import Reply, render
from runfold.workflows import RunSuspendedError, tool
from tests.server.serving import client_of, serving

ACME, ADMIN, READER, WRITER = (letter * 20 for letter in "axrw")
TOKENS = f"{ACME}:operator:acme:ann,{ADMIN}:operator::root,{READER}:reader,{WRITER}:writer"
LISTS = ["runs", "approvals", "operations", "quarantine/groups", "quarantine/records"]


@tool("write", key="order", amount="cents", postcondition=lambda operation, result: True)
def refund(order: str, cents: int) -> None:
    raise TimeoutError("No answer.")


def populate(ledger, tenant, number):
    """A run with an unknown event, one that waits for an approval, and one in doubt."""
    body = b"".join(render(Reply("Hi", unknown="event", model="gpt-5"), Api.OPENAI_RESPONSES, streamed=True))
    with ledger.run("w", run_id=f"{tenant}/odd-{number}", tenant=tenant, labels={"order": "7"}) as run:
        run.ingest(body.replace(b"not_invented_yet", f"new_{tenant}_{number}".encode()), api=Api.OPENAI_RESPONSES)
    for cents in (100, 9000):
        entry = ledger.run("w", run_id=f"{tenant}/{cents}-{number}", tenant=tenant, principal="support-agent")
        with pytest.raises(RunSuspendedError), entry:
            refund(f"{number}-{cents}", cents)
    for name in ("odd", 100, 9000):
        ledger.wait(f"{tenant}/{name}-{number}")


@pytest.fixture(params=["embedded", "kafka"])
def busy(request, topic_prefix):
    settings = {}
    if request.param == "kafka":
        kafka, url = request.getfixturevalue("kafka"), request.getfixturevalue("postgres_url")
        settings = {"kafka": kafka, "database_url": url, "topic_prefix": topic_prefix, "partitions": 2}
    with (
        Ledger(policy=POLICY, **settings) as ledger,
        folding(ledger.settings) if settings else contextlib.nullcontext(),
    ):
        for tenant, number in (("acme", 1), ("umbrella", 1), ("acme", 2)):
            populate(ledger, tenant, number)
        yield ledger


def get(client, path, **values):
    answer = client.get(f"/api/{path}", params=values)
    assert answer.status_code == 200, answer.text
    return answer.json()


def walk(client, path, **values):
    page = get(client, path, limit=1, **values)
    return page["items"] + (walk(client, path, **values | {"cursor": page["next"]}) if page["next"] else [])


def test_lists_are_paged_and_a_tenant_reads_only_its_own(busy, provider):
    with serving(busy, provider.url, TOKENS) as url:
        admin, acme = client_of(url, token=ADMIN), client_of(url, token=ACME)
        for path, values in [(path, {}) for path in LISTS] + [("approvals", {"all": 1}), ("operations", {"all": 1})]:
            everything = get(admin, path, **values)["items"]
            assert walk(admin, path, **values) == everything
            assert len(everything) == (9 if path == "runs" else 3)
            assert walk(acme, path, **values) == [each for each in everything if "umbrella" not in json.dumps(each)]
        assert walk(acme, "steps", run="acme/100-1") == get(acme, "steps", run="acme/100-1")["items"] != []

        for path, name in (("approvals", 9000), ("operations", 100)):
            assert [len(get(each, path, run_id=f"umbrella/{name}-1")["items"]) for each in (acme, admin)] == [0, 1]

        for client, share in ((acme, 2), (admin, 3)):
            buckets = get(client, "series")["items"]
            assert sum(each["runs"] for each in buckets) == 3 * share
            spent = sum(each["cost_usd"] or 0 for each in buckets)
            assert spent == pytest.approx(share * busy.view("acme/odd-1").cost_usd)
            assert sum(each["runs"] for each in get(client, "stats", by="tenant")["items"]) == 3 * share
            assert len(get(client, "find", value="7")["items"]) == share
            assert len(get(client, "runs", label="order=7")["items"]) == share
            queues = get(client, "status")["queues"]
            assert (queues.pop("handlers"), set(queues.values())) == (0, {share})
        assert get(acme, "status")["lag"]["events"] is None
        assert get(admin, "status")["lag"]["events"] is not None

        for path in [*LISTS, "series", "stats", "find"]:
            assert acme.get(f"/api/{path}", params={"tenant": "umbrella", "value": "7"}).status_code == 403
        [theirs] = get(admin, "quarantine/records", tenant="umbrella")["items"]
        assert get(acme, "quarantine/records", run_id=theirs["run_id"])["items"] == []
        for path in ("why", "steps", "quarantine/record"):
            asked = {"run": theirs["run_id"], "id": theirs["id"], "step": 0}
            assert [each.get(f"/api/{path}", params=asked).status_code for each in (acme, admin)] == [404, 200]


def test_a_change_needs_an_operator_of_that_tenant_and_a_reason(busy, provider):
    def changes(tenant):
        approval, operation = busy.approvals.list(tenant=tenant)[0], busy.operations.list(tenant=tenant)[0]
        return {
            "approvals/grant": {"id": approval.id},
            "approvals/deny": {"id": approval.id},
            "approvals/revoke": {"id": approval.id},
            "operations/settle": {"id": operation.id, "outcome": "done"},
            "quarantine/release": {"type": f"new_{tenant}_1"},
        }

    def post(token, path, body, reason="Checked."):
        return client_of(url, token=token).post(f"/api/{path}", json=body | {"reason": reason}).status_code

    with serving(busy, provider.url, TOKENS) as url:
        for path, body in changes("umbrella").items():
            assert [post(token, path, body) for token in ("", READER, WRITER, ACME)] == [401, 403, 403, 404]
            assert post(ADMIN, path, body, " ") == 400
        assert get(client_of(url, token=ADMIN), "status")["queues"] == {
            "quarantine": 3,
            "approvals": 3,
            "operations": 3,
            "handlers": 0,
        }

        assert [post(ACME, path, body) for path, body in changes("acme").items()] == [200, 409, 200, 200, 200]
        for name in ("odd", 100, 9000):
            busy.wait(f"acme/{name}-1")
            steps = get(client_of(url, token=ACME), "steps", run=f"acme/{name}-1")["items"]
            assert [each for each in steps if each["text"] == "Checked." and '"actor": "ann"' in json.dumps(each)]
        for path, actors in (("quarantine/allow", ["root"]), ("quarantine/disallow", [])):
            assert [post(token, path, {"type": "new"}) for token in (READER, ACME, ADMIN)] == [403, 403, 200]
            assert [each.actor for each in busy.quarantine.allowances()] == actors


def test_every_described_route_needs_a_token_and_its_role(ledger, provider):
    with serving(ledger, provider.url, TOKENS) as url:
        paths = get(client_of(url, token=READER), "openapi.json")["paths"]
        assert len(paths) > 20
        for path, [method] in paths.items():
            weak = WRITER if method == "get" else READER
            answers = [client_of(url, token=token).request(method, path) for token in ("", weak)]
            assert [each.status_code for each in answers] == [401, 403], path


def test_a_run_id_may_hold_anything(ledger, gateway):
    for run_id in ("..", "a//b/", "a/verdict", "line\n", "%2F?#& ☃"):
        with ledger.run("w", run_id=run_id):
            pass
        assert get(client_of(gateway), "why", run=run_id, step=0)["run"]["run_id"] == run_id
    assert get(client_of(gateway), "runs/line%0A")["run_id"] == "line\n"


def test_bad_input_is_refused_with_its_cause(gateway):
    for address, cause in {
        "runs?cursor=zz": "not a cursor",
        "approvals?cursor=zz": "not a cursor",
        "runs?limit=501": "limit",
        "runs?state=fine": "state",
        "runs?label=order": "NAME=VALUE",
        "runs?since=2026-01-01T00:00:00": "timezone",
        "runs?since=0001-01-01T00:00:00%2B01:00": "since",
        "operations?tenant=%00": "NUL",
        "stats?by=colour": "colour",
        "series?since=8000-01-01T00:00:00Z": "start before",
    }.items():
        answer = client_of(gateway).get(f"/api/{address}")
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (400, True), answer.text


@pytest.mark.parametrize("path", ["/", "/console", "/api/docs", "/console/static/main.js"])
def test_the_pages_need_no_token_and_carry_the_policy(ledger, provider, path):
    with serving(ledger, provider.url, TOKENS) as url:
        answer = client_of(url).get(path, follow_redirects=True)
    assert answer.status_code == 200
    assert answer.headers["content-security-policy"] == pages.SECURITY_HEADERS["content-security-policy"]


def test_the_lag_is_told_while_no_worker_folds(kafka, topic_prefix, postgres_url, provider):
    with Ledger(kafka=kafka, topic_prefix=topic_prefix, database_url=postgres_url, partitions=2) as ledger:
        with ledger.run("w"):
            pass
        ledger.flush()
        with serving(ledger, provider.url) as url:
            lag = get(client_of(url), "status")["lag"]
    assert (lag["is_current"], lag["events"]) == (False, 2)
