"""A model named `m` has no price, so each of these replies counts $1.50, and an estimate about $0.31."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
import sqlalchemy as sa
from google.genai import errors as google_errors
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli.app import app
from runfold.ops import caps
from runfold.ops.explain import explain
from runfold.projections.store.notification_tables import notifications
from runfold.projections.store.spend import NANO, run_scope
from runfold.runtime.access import runtime_of
from runfold.schemas import Api
from runfold.schemas.errors import UsageError
from runfold.testing import Batch, Embeddings, HttpError, Raw, Reply, Stall, Usage
from tests.apis import SDK_APIS
from tests.consumers.jobs import test_batches as batches
from tests.log.kafka.support import eventually, settings_for
from tests.sdks import KEY, Sdks
from tests.server.serving import serving
from tests.sockets import ask

COSTLY = Reply("ok", usage=Usage(input=50_000, output=10_000))
ESTIMATE = pytest.approx(0.3075, abs=0.001)


@pytest.fixture(autouse=True)
def costly(provider):
    provider.responder = lambda request: COSTLY


def counted(ledger, run_id):
    spend = runtime_of(ledger).spend
    spend.store()
    spent = spend.totals.spent(run_scope(run_id))
    return spent and spent / NANO


def calls_until_refused(call):
    for made in range(20):
        try:
            call()
        except Exception as error:
            if "spend cap" not in str(error):
                raise
            return made, error
    raise AssertionError("No call was refused.")


def through(gateway, **headers):
    headers = {f"Runfold-{name.replace('_', '-')}": value for name, value in headers.items()}
    client = openai.OpenAI(api_key=KEY, base_url=f"{gateway}/openai/v1", default_headers=headers)
    return lambda: client.responses.create(model="m", input="hi")


def test_each_sdk_raises_its_own_error_once_and_nothing_is_sent(ledger, provider, sdks):
    errors = {"openai": openai.APIStatusError, "anthropic": anthropic.APIStatusError, "gemini": Exception}
    for api in SDK_APIS:
        for streamed in (False, True):
            provider.requests.clear()
            with ledger.run("w", spend_cap=1) as run:
                made, error = calls_until_refused(lambda: sdks.call(api, streamed))  # noqa: B023
            view = ledger.wait(run.run_id)
            kind = google_errors.ClientError if api == Api.GEMINI_GENERATE_CONTENT else errors[api.partition(".")[0]]
            assert isinstance(error, kind)
            assert (getattr(error, "status_code", None) or error.code) == 402
            assert "spend cap of $1.00" in str(error)
            assert (view.state, view.reason, len(view.calls)) == ("failed", "spend_cap", made + 1)
            assert len(provider.requests) == made
            assert made == 1 or (api == Api.OPENAI_CHAT and streamed)
    assert "spend cap of $1.00" in " ".join(explain(view).details)


@pytest.mark.anyio
async def test_an_async_call_is_refused_in_a_consequential_run_without_content(ledger, provider, sdks):
    async with ledger.run("w", spend_cap=1, consequential=True, capture="metadata") as run:
        await sdks.acall()
        with pytest.raises(openai.APIStatusError, match="spend cap"):
            await sdks.acall()
    assert (ledger.wait(run.run_id).reason, len(provider.requests)) == ("spend_cap", 1)


def test_a_priced_call_counts_what_the_fold_says(ledger, sdks):
    with ledger.run("w", spend_cap=1) as run:
        sdks.openai.responses.create(model="gpt-5", input="hi")
    assert counted(ledger, run.run_id) == pytest.approx(ledger.wait(run.run_id).calls[0].cost.usd)


def test_a_cap_only_tightens_and_children_share_it(ledger, sdks):
    with ledger.run("w", run_id="parent", spend_cap=4):
        sdks.call()
        with ledger.run("w", run_id="child", spend_cap=100), ledger.run("w", run_id="grandchild"):
            sdks.call()
    with ledger.run("w", run_id="grandchild"):  # Alone, it is still its ancestors'.
        made, error = calls_until_refused(sdks.call)
    assert (made, error.response.headers["runfold-spend-cap"]) == (1, "enclosing-run")
    with ledger.run("w", run_id="parent", spend_cap=100):
        assert calls_until_refused(sdks.call)[0] == 0
    assert (counted(ledger, "parent"), counted(ledger, "child")) == (4.5, 3)


def test_the_setting_is_the_cap_of_a_run_that_has_none(provider):
    with Ledger(run_cap=1) as ledger:
        sdks = Sdks(ledger, provider.url)
        with ledger.run("w"):
            assert calls_until_refused(sdks.call)[0] == 1
        with ledger.run("w", run_id="own", spend_cap=4):
            sdks.call()
        with ledger.run("w", run_id="own"):
            assert calls_until_refused(sdks.call)[0] == 2
        with serving(ledger, provider.url) as gateway:
            assert calls_until_refused(through(gateway, Run="asks", Spend_Cap="100"))[0] == 1


@pytest.mark.parametrize("cap", [-1, float("nan"), float("inf"), "five", True])
def test_a_cap_is_a_number_of_dollars(ledger, cap):
    with pytest.raises(UsageError, match="spend_cap is a number of US dollars"):
        ledger.run("w", spend_cap=cap)


def test_a_call_without_usage_counts_its_estimate_and_a_rejected_one_nothing(ledger, provider, sdks):
    cases = [(Reply("ok", cut=True), ESTIMATE), (Reply("ok", usage=None), ESTIMATE), (HttpError(400), 0)]
    for answer, amount in cases:
        provider.script(answer)
        with ledger.run("w", spend_cap=5) as run:
            try:
                sdks.call()
            except openai.BadRequestError:
                assert amount == 0
        assert counted(ledger, run.run_id) == amount


def test_an_open_call_is_counted_before_it_is_sent(ledger, provider, sdks):
    """So a process that is killed has paid, and calls at the same time see each other."""
    provider.script(Reply("ok", stall=(stall := Stall()), after=0))
    with ledger.run("w", spend_cap=0.3) as run:
        stream = sdks.start()
        assert counted(ledger, run.run_id) == ESTIMATE
        assert calls_until_refused(sdks.call)[0] == 0
        stream.close()
        stall.release()
    assert counted(ledger, run.run_id) == ESTIMATE


def test_a_job_is_counted_once_and_can_be_polled_and_cancelled_at_the_cap(ledger, provider, sdks):
    job = {"id": "resp_1", "object": "response", "model": "m", "output": [], "background": True}
    done = job | {"status": "completed", "usage": {"input_tokens": 50_000, "output_tokens": 10_000}}
    bodies = [job | {"status": "queued"}, done, done, done]
    provider.script(*(Raw(json.dumps(each).encode(), headers={"content-type": "application/json"}) for each in bodies))
    with ledger.run("w", spend_cap=0.1) as run:
        sdks.openai.responses.create(model="m", input="hi", background=True)
        assert counted(ledger, run.run_id) == ESTIMATE
        sdks.openai.responses.retrieve("resp_1")
        sdks.openai.responses.retrieve("resp_1")
        sdks.openai.responses.cancel("resp_1")
    assert (counted(ledger, run.run_id), len(provider.requests)) == (1.5, 4)


def test_embeddings_and_other_paid_requests_count_and_their_refusal_fails_the_run(ledger, provider, sdks):
    def embed():
        sdks.openai.embeddings.create(model="m", input=str(len(provider.requests)))

    def draw():
        sdks.openai.images.generate(prompt="a cat")

    def batch():
        sdks.openai.batches.create(completion_window="24h", endpoint="/v1/responses", input_file_id="file-1")

    empty = Raw(b'{"id": "batch_1", "status": "validating"}', headers={"content-type": "application/json"})
    for call, answer, amount in [(embed, Embeddings(tokens=10_000), 0.15), (draw, empty, 0.1), (batch, empty, 10)]:
        provider.script(COSTLY, answer)
        with ledger.run("w", spend_cap=1.55) as run:
            sdks.call()
            assert calls_until_refused(call)[0] == 1
        view = ledger.wait(run.run_id)
        assert (view.state, view.reason) == ("failed", "spend_cap")
        assert counted(ledger, run.run_id) == pytest.approx(1.5 + amount)


@pytest.mark.parametrize("form", batches.FORMS)
def test_a_batch_counts_a_fixed_amount_and_then_its_items_once(ledger, provider, sdks, form):
    provider.responder = None
    items = {"a": COSTLY, "b": COSTLY, "c": HttpError(400)}
    batch_id = batches.start(sdks, provider, form, items, options={"spend_cap": 2})
    assert counted(ledger, "r") == 10
    with ledger.run("nightly", run_id="r"):
        provider.script(Batch(items))  # With this, the provider takes an upload.
        assert calls_until_refused(lambda: batches.create(sdks, form, ["d"]))[0] == 0
        for _ in range(2):
            batches.read(sdks, form, batch_id)
            assert counted(ledger, "r") == 3


def test_a_short_download_keeps_the_estimate_until_a_whole_one(ledger, provider, sdks):
    provider.responder, kept = None, iter([0, 1, 2])
    batch = Batch({"a": COSTLY, "b": COSTLY}, download=lambda body: Raw(b"".join(body.splitlines(True)[: next(kept)])))
    provider.script(batch)
    with ledger.run("w", run_id="r", spend_cap=99):
        batch_id = batches.create(sdks, "anthropic", ["a", "b"])
    for amount in (10, 10, 3):
        batches.read(sdks, "anthropic", batch_id)
        assert counted(ledger, "r") == amount


def test_a_late_cap_counts_children_and_batches_whether_read_or_open(ledger, provider, sdks):
    def start():
        provider.script(Batch({"a": Reply("ok", usage=Usage(input=1_000_000, output=0))}))
        params = {"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": []}
        return sdks.anthropic.messages.batches.create(requests=[{"custom_id": "a", "params": params}]).id

    def counts():
        return counted(ledger, "r"), caps.tenant_cap(runtime_of(ledger), "acme").counted_usd

    provider.responder = None
    with ledger.run("w", run_id="r", tenant="acme"), ledger.run("w"):
        batches.read(sdks, "anthropic", start())
        still_open = start()
    (child,) = ledger.wait("r").child_run_ids
    (items,) = ledger.wait(child).child_run_ids
    each = ledger.wait(items).calls[0].cost.usd
    for _ in range(2):
        caps.set_cap(runtime_of(ledger), "acme", 99, actor="ana")
        with ledger.run("w", run_id="r", spend_cap=99):
            assert counts() == (each + 10, each + 10)
    batches.read(sdks, "anthropic", still_open)
    assert counts() == (2 * each, 2 * each)


@pytest.mark.parametrize("path", ["async-invoke", "guardrail/g/version/1/apply", "guardrail-checks/invoke"])
def test_bedrocks_other_paid_requests_are_refused(ledger, provider, path):
    with ledger.run("w", spend_cap=0), ledger.http_client() as client:
        assert client.post(f"{provider.url}/{path}", json={}).status_code == 402
    assert not provider.requests


def test_each_steer_counts_and_is_refused_at_the_cap(ledger, provider, sdks):
    steer = {"type": "response.steer", "input": "shorter", "previous_response_id": "resp_1"}
    with sdks.openai.responses.connect() as socket, ledger.run("w", run_id="r", spend_cap=0.15):
        assert calls_until_refused(lambda: socket.send(steer))[0] == 2
    assert counted(ledger, "r") == 0.2
    with serving(ledger, provider.url) as gateway:
        client = openai.OpenAI(api_key=KEY, base_url=f"{gateway}/openai/v1")
        with client.responses.connect(extra_headers={"Runfold-Spend-Cap": "0"}) as socket:
            socket.send(steer)
            assert socket.recv().error.code == "spend_cap_reached"


def test_the_gateway_refuses_and_a_tapped_client_is_counted_once(ledger, provider):
    with serving(ledger, provider.url) as gateway:
        assert calls_until_refused(through(gateway, Run="r", Spend_Cap="2"))[0] == 2
        assert calls_until_refused(through(gateway, Run="r"))[0] == 0
        assert ledger.wait("r").reason == "spend_cap"
        with pytest.raises(openai.BadRequestError, match="Runfold-Spend-Cap is a number"):
            through(gateway, Spend_Cap="lots")()

        caps.set_cap(runtime_of(ledger), "acme", 100, actor="ana")
        tapped = Sdks(ledger, f"{gateway}/openai").openai
        with ledger.run("w", tenant="acme", spend_cap=0.1) as run:
            assert (
                calls_until_refused(
                    lambda: tapped.responses.create(model="m", input="hi", extra_headers=run.headers())
                )[0]
                == 1
            )
        assert counted(ledger, run.run_id) == caps.tenant_cap(runtime_of(ledger), "acme").counted_usd == 1.5
    assert len(provider.requests) == 3
    assert not any("runfold-hold" in each.headers for each in provider.requests)


def test_a_tapped_client_of_the_gateway_has_its_usage_and_cost_once(ledger, provider, tmp_path):
    def rows(run_id):
        query = f"SELECT input_tokens, cost_note FROM runfold_calls WHERE run_id = '{run_id}'"
        return sorted(batches.sql(ledger, query), key=str)

    def client(ledger, run):
        return Sdks(ledger, f"{gateway}/openai").openai.with_options(default_headers=run.headers())

    provider.responder = lambda request: batches.good()
    with serving(ledger, provider.url) as gateway:
        with ledger.run("w", run_id="r", tenant="acme") as run:
            client(ledger, run).responses.create(model="gpt-5", input="hi")
            with client(ledger, run).responses.connect(extra_headers=run.headers()) as socket:
                ask(socket)
            provider.script(Embeddings(tokens=1000))
            client(ledger, run).embeddings.create(model="text-embedding-3-small", input="hi")
        eventually(lambda: ledger.wait("r").state == "completed")
        assert rows("r") == [(1000, None)] * 3 + [(None, "in_gateway")] * 3
        assert ledger.wait("r").input_tokens == 3000
        caps.set_cap(runtime_of(ledger), "acme", 9, actor="ana")
        assert caps.tenant_cap(runtime_of(ledger), "acme").counted_usd == pytest.approx(2 * 0.00225 + 0.00002)

        with Ledger(dir=tmp_path / "another") as another:
            with another.run("w", run_id="own") as run:
                client(another, run).responses.create(model="gpt-5", input="hi")
            assert another.wait("own").calls[0].cost.usd == pytest.approx(0.00225)

        provider.responder = None
        provider.script(Batch({"a": batches.good()}))
        with ledger.run("w", run_id="b") as run:
            tapped = SimpleNamespace(openai=client(ledger, run))
            batches.read(tapped, "openai", batches.create(tapped, "openai", ["a"]))
        assert batches.state(ledger, "b") == ("completed", None)
        assert [each.custom_id for each in batches.items_of(ledger, "b")] == ["a"]


def test_calls_on_a_socket_are_refused_and_counted_once(ledger, provider, sdks):
    with sdks.openai.responses.connect() as socket, ledger.run("w", spend_cap=2) as run:
        assert calls_until_refused(lambda: ask(socket))[0] == 2
    assert ledger.wait(run.run_id).reason == "spend_cap"
    with serving(ledger, provider.url) as gateway:
        with ledger.run("w", run_id="r", spend_cap=0.1) as run:
            headers = run.headers()
            with Sdks(ledger, f"{gateway}/openai").openai.responses.connect(extra_headers=headers) as socket:
                assert ask(socket)[-1].type == "response.completed"
        assert counted(ledger, "r") == 1.5
        client = openai.OpenAI(api_key=KEY, base_url=f"{gateway}/openai/v1", default_headers=headers)
        with client.responses.connect() as socket:
            assert [(each.type, each.error.code) for each in ask(socket)] == [("error", "spend_cap_reached")]
        with pytest.raises(Exception, match="402"):
            client.realtime.connect(model="m").enter()
    with sdks.openai.realtime.connect(model="m") as socket, ledger.run("w", run_id="r"):
        assert calls_until_refused(socket.response.create)[0] == 0
    assert len(provider.requests) == 3


def test_an_operator_sets_tenants_caps_and_is_told_once(ledger, provider, sdks):
    def command(*words):
        result = CliRunner().invoke(app, ["caps", *words])
        assert result.exit_code == 0, result.output
        runtime.controls.sync()
        return result.stdout

    def calls_of(tenant):
        with ledger.run("w", tenant=tenant, spend_cap=1000):
            return calls_until_refused(sdks.call)[0]

    runtime = runtime_of(ledger)
    runtime.database.notifies_since = 0
    command("set", "1", "--default", "--actor", "ana")
    command("set", "4", "--tenant", "acme", "--actor", "ana")
    assert [calls_of(each) for each in ("acme", "acme", "other", None)] == [3, 0, 1, 1]
    assert calls_until_refused(sdks.call)[0] == 0
    command("set", "5", "--tenant", "acme", "--actor", "ana")
    assert calls_of("acme") == 1
    listed = json.loads(command("list", "--json"))["tenants"]
    assert [(each["tenant"], each["cap_usd"], each["counted_usd"]) for each in listed] == [
        (None, 1, 1.5),
        ("acme", 5, 6),
        ("other", 1, 1.5),
    ]
    assert "$6.00" in command("list")
    with runtime.database.reading() as connection:
        told = connection.scalars(sa.select(notifications.c.data).filter_by(type="spend_cap.reached"))
        assert sorted(json.loads(each)["cap"] for each in told) == ["$1.00", "$1.00", "$4.00", "$5.00"]


def test_a_new_cap_begins_with_what_was_spent_and_forgetting_resets_nothing(ledger, sdks):
    def call():
        sdks.openai.responses.create(model="gpt-5", input="hi", store=False)

    with ledger.run("w", run_id="r", tenant="acme"):
        call()
    assert counted(ledger, "r") is None
    caps.set_cap(runtime_of(ledger), "acme", 0.2, actor="ana")
    with ledger.run("w", run_id="r", spend_cap=9):
        assert calls_until_refused(call)[0] == 1
    before = counted(ledger, "r")
    ledger.flush()
    for words in (["forget", "r", "--yes", "--actor", "ana", "--reason", "asked"], ["rebuild"]):
        result = CliRunner().invoke(app, words)
        assert result.exit_code == 0, result.output
    assert before == counted(ledger, "r") == caps.tenant_cap(runtime_of(ledger), "acme").counted_usd
    with ledger.run("w", tenant="acme"):
        assert calls_until_refused(call)[0] == 0


def test_without_a_database_only_a_capped_call_is_refused(provider, tmp_path):
    (tmp_path / "file").touch()
    with Ledger(database_url=f"sqlite:///{tmp_path}/file/ledger.db") as ledger:
        client = Sdks(ledger, provider.url).openai.with_options(max_retries=0)
        with ledger.run("w"):
            client.responses.create(model="m", input="hi")
        with ledger.run("w", spend_cap=5), pytest.raises(openai.InternalServerError, match="cannot say"):
            client.responses.create(model="m", input="hi")
    assert len(provider.requests) == 1


def test_a_child_is_tied_to_a_parent_that_was_entered_while_the_database_was_down(provider, tmp_path):
    (obstacle := tmp_path / "folder").touch()
    with (
        Ledger(database_url=f"sqlite:///{obstacle}/ledger.db") as ledger,
        ledger.run("w", run_id="parent", spend_cap=5),
    ):
        obstacle.unlink()
        obstacle.mkdir()
        with ledger.run("w"):
            Sdks(ledger, provider.url).call()
        assert counted(ledger, "parent") == 1.5


def test_on_kafka_without_a_worker_it_holds_across_machines(
    provider, kafka, topic_prefix, postgres_url, tmp_path, monkeypatch
):
    monkeypatch.setattr("runfold.runtime.lookups.TIMEOUT_S", 60)

    def machine(name):
        return Ledger(settings_for(kafka, topic_prefix, tmp_path / name, database_url=postgres_url))

    with machine("a") as first, machine("b") as second:
        with first.run("w", run_id="r", spend_cap=4):
            Sdks(first, provider.url).call()
        with second.run("w", run_id="r"):
            assert calls_until_refused(Sdks(second, provider.url).call)[0] == 2

        provider.requests.clear()
        provider.responder = lambda request: Reply("ok", usage=None)  # Each counts its estimate.

        def send(ledger):
            with ledger.run("w", run_id="race", spend_cap=1), ledger.http_client() as client:
                return client.post(f"{provider.url}/v1/responses", json={"model": "m", "input": "hi"}).status_code

        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(send, [first, second] * 8)) == [200] * 4 + [402] * 12
        assert len(provider.requests) == 4
