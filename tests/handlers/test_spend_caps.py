from runfold.ops.explain import explain
from tests.sdks import Sdks


def test_a_handler_has_the_runs_cap_and_gives_up_at_once(desk, provider):
    desk.granted(spend_cap=0)
    desk.handle(lambda run: (desk.pay(run), Sdks(desk.ledger, provider.url).call()))

    view = desk.resume(until=desk.queue)

    assert [(each.tries, "spend cap" in each.error) for each in desk.queue()] == [(1, True)]
    assert (view.state, provider.requests, desk.shop.sends) == ("failed", [], 1)
    assert "spend cap of $0.00" in " ".join(explain(view).details)
