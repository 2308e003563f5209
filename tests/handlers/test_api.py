"""The queue through the HTTP API."""

from tests.handlers.test_resuming import fail
from tests.server.test_api import ACME, ADMIN, TOKENS, client_of, get, serving, walk


def test_a_tenant_lists_and_retries_only_its_own(desk, provider):
    for tenant in ("acme", "umbrella"):
        desk.granted(tenant, tenant=tenant)
    desk.granted()
    desk.handle(fail, tries=1)
    desk.resume(lambda: len(desk.queue()) == 3)

    with serving(desk.ledger, provider.url, TOKENS) as url:
        admin, acme = client_of(url, token=ADMIN), client_of(url, token=ACME)
        assert {each["run_id"] for each in walk(acme, "handlers")} == {"acme", desk.run_id}
        assert [len(get(each, "handlers", run_id="umbrella")["items"]) for each in (acme, admin)] == [0, 1]
        assert [get(each, "status")["queues"]["handlers"] for each in (acme, admin)] == [2, 3]
        assert get(acme, "why", run="acme")["why"]["steps"][0]["topic"] == "handlers"

        answers = [each.post("/api/handlers/retry", json={"run_id": "umbrella"}) for each in (acme, admin, admin)]
        assert [each.status_code for each in answers] == [404, 200, 200]
        assert get(admin, "status")["queues"]["handlers"] == 2
        view = desk.ledger.wait("umbrella")
        [(_, retried)] = desk.runtime.reader("umbrella").facts("handler_retried")
        assert (retried.detail.act.actor, view.reason) == (get(admin, "session")["name"], "entry_raised")
