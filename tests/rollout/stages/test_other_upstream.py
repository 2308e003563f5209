"""A bundle that is on the application's API, and at another upstream."""

import openai
import pytest

from runfold.rollout import Clients
from runfold.runtime.access import runtime_of
from runfold.schemas import RunfoldError
from runfold.testing import Reply, ScriptedProvider
from runfold.workflows import converse
from tests.rollout.stages.test_calls import HI, OTHER, SAME, rig, rig_for  # noqa: F401
from tests.sdks import Sdks

# ruff: noqa: F811
KEY_OF_EU, OWN = "key-of-eu-0a1b2c3d", "own-0a1b2c3d"


@pytest.fixture
def eu(surroundings, monkeypatch, provider):
    with ScriptedProvider() as eu:
        monkeypatch.setenv("RUNFOLD_UPSTREAM_EU_URL", eu.url)
        monkeypatch.setenv("RUNFOLD_UPSTREAM_EU_API_KEY", KEY_OF_EU)
        eu.responder = provider.responder = lambda request: Reply("Hello.")
        yield eu


@pytest.fixture
def loop(rig_for, eu, ledger, provider):
    def loop(api, method, options="", **arguments):
        rig_for("tap").at("canary", f"{api}\nupstream = 'eu'\n{options}", api, tools=())
        with ledger.run("refunds", run_id="r") as run:
            return converse(run, method(Sdks(ledger, provider.url)), model="old-model", **arguments)

    return loop


def test_the_loop_sends_the_bundles_headers_and_not_the_applications(loop, eu):
    options = "options = { extra_headers = { x-region = 'eu' } }"
    loop(SAME, lambda sdks: sdks.openai.chat.completions.create, options, messages=HI, extra_headers={"x-key": OWN})

    (sent,) = eu.requests
    assert (sent.headers["x-region"], OWN in str(sent.headers)) == ("eu", False)


def test_the_loop_takes_neither_googles_address_nor_its_headers_along(loop, eu, provider):
    config = {"http_options": {"base_url": provider.url, "headers": {"x-key": OWN}, "extra_body": {"nextYear": 1}}}
    api = "api = 'gemini.generate_content'"
    outcome = loop(api, lambda sdks: sdks.gemini.models.generate_content, contents="Hi", config=config)

    (sent,) = eu.requests
    assert (outcome.text, sent.model, sent.json["nextYear"], provider.requests) == ("Hello.", "new-model", 1, [])
    assert (sent.headers["x-goog-api-key"], OWN in str(sent.headers)) == (KEY_OF_EU, False)


def test_the_loop_keeps_anthropics_beta_method_and_not_the_applications_workspace(loop, eu):
    arguments = {"messages": HI[1:], "max_tokens": 9, "betas": ["next-year"], "workspace_id": OWN}
    outcome = loop(OTHER, lambda sdks: sdks.anthropic.beta.messages.create, **arguments)

    (sent,) = eu.requests
    assert (outcome.text, sent.headers["anthropic-beta"], OWN in str(sent.headers)) == ("Hello.", "next-year", False)


def test_the_loops_background_job_stays_where_it_is_polled(loop, eu, provider, ledger):
    loop("api = 'openai.responses'", lambda sdks: sdks.openai.responses.create, input="Hi", background=True)

    assert ([each.model for each in provider.requests], eu.requests) == (["old-model"], [])
    assert ledger.wait("r").labels["rollout.moved"] == "unsupported"


def test_the_callers_key_is_kept_out_of_the_log_though_it_is_not_sent(rig, eu, ledger):
    rig.at("canary", f"{SAME}\nupstream = 'eu'")
    rig.chat([{"role": "user", "content": f"Is {OWN} right?"}], extra_headers={"Authorization": f"Bearer {OWN}"})

    rig.view()
    logged = b"".join(event.raw or b"" for event in runtime_of(ledger).reader("r").events())
    assert (len(eu.requests), b"right?" in logged, OWN.encode() in logged) == (1, True, False)


def test_a_client_that_is_not_tapped_is_named_as_the_cause(rig_for, eu, ledger):
    rig = rig_for("tap").at("canary", f"{SAME}\nupstream = 'eu'")
    rig.rollout._attachment.clients = Clients(ledger, {"eu": openai.OpenAI(base_url=f"{eu.url}/v1", api_key=KEY_OF_EU)})

    with pytest.raises(RunfoldError, match="client for the upstream eu is not tapped"):
        rig.chat()
