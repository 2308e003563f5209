"""A run's terms hold for every writer, and no tenant joins another's run."""

import socket
import threading

import pytest
import sqlalchemy as sa

from runfold import Ledger
from runfold.log.records import EventBatch, RunKey
from runfold.producers.recording.headers import RunHeaders
from runfold.producers.recording.offered_tools import OfferedTool
from runfold.projections.store.database import DatabaseError
from runfold.run import EntryOptions, set_entry_options
from runfold.runtime import lookups
from runfold.schemas import Api
from runfold.schemas.names import InvalidNameError
from runfold.testing import Reply, render
from runfold.workflows import HostedPolicy
from runfold.workflows.hosted.terms import policy_for, rules_of
from tests.restricted import as_read_only
from tests.sdks import Sdks
from tests.server.serving import client_of, serving

PRIVATE = "Ann has asthma"
STRICT = {"metadata": {"capture": "metadata"}, "hook": {"redact": lambda text: text.replace("asthma", "[x]")}}


def say(run, text):
    run.ingest(b"".join(render(Reply(text), Api.OPENAI_CHAT, streamed=True)))


def logged(ledger):
    ledger.flush()
    with ledger.subscribe("events", follow=False) as events:
        return repr(list(events))


def copy_log(source, target):
    """As when two machines write to one topic and share no database."""
    source.flush()
    records = source._runtime.backend.log.read(0)
    for each in records:
        batch = EventBatch(RunKey(each.key.decode(), each.workflow, each.tenant), [each.kind], [each.value])
        target._runtime.backend.log.append([batch])
        target.view(each.key.decode())  # Each is a batch of its own.


@pytest.mark.parametrize("machine", ["same", "other"])
@pytest.mark.parametrize("terms", STRICT)
def test_later_entries_and_acts_keep_no_content(tmp_path, terms, machine):
    shared = {"database_url": f"sqlite:///{tmp_path}/shared.db"} if machine == "other" else {}
    with Ledger(dir=tmp_path / "same", **shared, **STRICT[terms]) as first:
        with first.run("clinic", run_id="r"):
            pass
        first.wait("r")
    with Ledger(dir=tmp_path / machine, **shared) as later:
        with later.run("clinic", run_id="r", capture="full") as run:
            say(run, PRIVATE)
            with later.run("child") as child:
                say(child, PRIVATE)
        later.verdict("r", "rejected", PRIVATE)
        later.cancel("r", PRIVATE)
        with later.run("clinic", run_id="free") as run:
            pass
        later.verdict("free", "accepted", "Looks right")
        assert "asthma" not in logged(later)
        assert "Looks right" in logged(later)


def test_a_process_without_the_hook_does_not_cost_later_entries_their_content(ledger):
    with Ledger(**STRICT["hook"]) as hooked:
        for each in (hooked, ledger, hooked):
            with each.run("clinic", run_id="r") as run:
                say(run, PRIVATE)
        assert [call.text for call in hooked.wait("r").calls] == ["Ann has [x]", "", "Ann has [x]"]


def test_a_reason_is_left_out_where_the_terms_cannot_be_learnt(tmp_path):
    with Ledger(database_url=f"sqlite:///{tmp_path}/shared.db") as ledger:
        ledger.verdict("elsewhere", "rejected", PRIVATE)
        view = ledger.wait("elsewhere")
        assert (view.verdict, view.verdict_reason) == ("rejected", None)


def test_headers_carry_the_terms_to_a_ledger_that_knows_nothing(tmp_path, provider):
    policy = HostedPolicy(tools=["code_execution"], mcp_servers=["https://mcp.example/s/k3y-in-path"])
    with Ledger(**STRICT["hook"]) as first, first.run("clinic", hosted=policy) as run:
        naming = RunHeaders.of({name.lower(): value for name, value in run.headers().items()})
        assert "k3y-in-path" not in logged(first)
    with Ledger(dir=tmp_path / "other") as other:
        later, openai = other.run("clinic", run_id=naming.run_id), Sdks(other, provider.url).openai
        set_entry_options(later, EntryOptions(naming))
        with later:
            with pytest.raises(Exception, match="web_search"):
                openai.responses.create(model="m", input=PRIVATE, tools=[{"type": "web_search"}])
            inherited = later._entered.hosted
            say(later, PRIVATE)
        assert (provider.requests, inherited.version) == ([], policy.version)
        assert "asthma" not in logged(other)


@pytest.mark.parametrize(
    ("header", "value"), [("capture", "some"), ("redacted", "2"), ("hosted", "a:b"), ("hosted", "!")]
)
def test_a_malformed_term_is_refused(header, value):
    with pytest.raises(InvalidNameError, match=f"Runfold-{header.title()}"):
        RunHeaders.of({f"runfold-{header}": value})


def test_a_later_policy_only_narrows(ledger):
    with ledger.run("w", run_id="r", hosted=HostedPolicy(tools=["web_search"], domains=["a.org", "x.b.org"])):
        pass
    wider = HostedPolicy(tools=["web_search", "code_execution"], domains=["b.org", "c.org"], max_output=9)
    with Ledger() as other, other.run("w", run_id="r", hosted=wider) as run:
        both = run._entered.hosted
    assert (both.tools, both.domains, both.max_output) == (("web_search",), ("x.b.org",), 9)


def test_a_policy_from_the_log_knows_its_servers_and_refuses_what_it_cannot_check():
    given = HostedPolicy(tools=["web_fetch"], mcp_servers=["https://a.org/mcp"], check_output=lambda *_: None)
    read = policy_for({given.version: rules_of(given)}, lambda version: None)
    offers = [OfferedTool(tool="mcp", address=address) for address in ("https://a.org/mcp/?key=1", "https://b.org/mcp")]
    assert [read.breach_in_offer(offer) is None for offer in offers] == [True, False]
    assert read.breach_in_evidence("web_fetch", "{}", is_from_the_web=True).rule == "check_output"
    assert policy_for({"unread": ""}, lambda version: None).breach_in_offer(offers[0]).rule == "mcp_servers"


def test_the_fold_keeps_another_tenant_out(ledger, tmp_path):
    with ledger.run("orders", run_id="r", tenant="acme") as run:
        say(run, "Ours")
    ledger.wait("r")
    with Ledger(dir=tmp_path / "other") as other:
        with other.run("theirs", run_id="r", tenant="beta", labels={"who": PRIVATE}) as run:
            say(run, PRIVATE)
        other.cancel("r", PRIVATE)
        copy_log(other, ledger)
    view = ledger.view("r")
    assert (view.tenant, [call.text for call in view.calls], view.labels) == ("acme", ["Ours"], {})
    assert view.state != "cancelled"
    assert [each.type for each in ledger.quarantined(run_id="r")] == ["other_tenant"] * 2
    with ledger._runtime.database.reading() as connection:
        names = sa.inspect(connection).get_table_names()
        rows = repr([connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in names])
    for shown in (rows, repr(view), repr(ledger._runtime.events("r"))):
        assert "asthma" not in shown
        assert "beta" not in shown


@pytest.mark.parametrize("terms", STRICT)
def test_the_fold_drops_content_of_a_writer_that_could_not_learn_the_terms(tmp_path, terms):
    with Ledger(**STRICT[terms]) as first, Ledger(dir=tmp_path / "other") as other:
        for each in (first, other):
            with each.run("clinic", run_id="r") as run:
                say(run, PRIVATE)
        first.wait("r")
        copy_log(other, first)
        view = first.view("r")
        assert (view.state, len(view.calls)) == ("completed", 2)
        assert "asthma" not in repr(view) + repr(first._runtime.events("r"))


def test_nobody_waits_behind_an_overdue_lookup_until_it_is_answered(monkeypatch):
    monkeypatch.setattr(lookups, "TIMEOUT_S", 0.01)
    asker, unlocked, begun = lookups.Lookups(), threading.Event(), []
    with pytest.raises(DatabaseError, match="did not answer"):
        asker.ask(unlocked.wait)
    with pytest.raises(DatabaseError, match="earlier query"):
        asker.ask(lambda: begun.append(True))
    unlocked.set()
    asker._overdue.result()
    monkeypatch.setattr(lookups, "TIMEOUT_S", 60)
    assert (asker.ask(lambda: 7), begun) == (7, [])


def test_an_ordinary_run_goes_on_beside_a_silent_database(monkeypatch):
    monkeypatch.setattr(lookups, "TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        ledger = Ledger(database_url=f"postgresql://u@127.0.0.1:{mute.getsockname()[1]}/x?connect_timeout=600")
        with ledger.run("chat", run_id="r") as run:
            say(run, "Hello")
            run.cancel()
        ledger.verdict("r", "rejected", "Too late")
        kinds = [record.kind for record in ledger._runtime.backend.log.read(0)]
    ledger.close()
    assert kinds[-3:] == ["run_cancelled", "entry_closed", "verdict"]


@pytest.mark.parametrize("terms", STRICT)
def test_a_gateway_on_another_machine_keeps_to_the_headers(tmp_path, provider, terms):
    with Ledger(**STRICT[terms]) as first:
        run = first.run("clinic", hosted=HostedPolicy(mcp_servers=["https://a.org/mcp"]))
        with as_read_only(run):
            headers = run.headers()
    writer = {"type": "mcp", "server_label": "a", "server_url": "https://a.org/mcp", "require_approval": "never"}
    provider.script(Reply(PRIVATE))
    with Ledger(dir=tmp_path / "other") as other:
        with serving(other, provider.url) as url, client_of(url) as client:
            bodies = [
                {"model": "m", "input": PRIVATE, "tools": each} for each in ([], [{"type": "web_search"}], [writer])
            ]
            replies = [client.post("/openai/v1/responses", headers=headers, json=body) for body in bodies]
        assert ([each.is_success for each in replies], len(provider.requests)) == ([True, False, False], 1)
        assert "asthma" not in logged(other)


def test_a_child_does_not_join_the_run_of_another_tenant(ledger):
    with ledger.run("w", run_id="order-1", tenant="b"):
        pass
    with ledger.run("w", tenant="a"):
        with pytest.raises(ValueError, match="another tenant than 'a'"), ledger.run("w", run_id="order-1"):
            pass
        with ledger.run("w", run_id="order-1", tenant="b"):
            pass
    assert len(ledger.wait("order-1").entries) == 2


def test_another_process_knows_the_terms_as_soon_as_the_run_is_entered(ledger):
    with Ledger() as other, ledger.run("clinic", run_id="r", tenant="a", capture="metadata"):
        known = other._runtime.known_runs.get("r")
    assert (known.owner.tenant, known.terms.metadata_only) == ("a", True)


def test_a_forgotten_id_keeps_no_further_content(tmp_path):
    with Ledger(database_url=f"sqlite:///{tmp_path}/shared.db") as ledger:
        with ledger.run("clinic", run_id="r", capture="metadata"):
            pass
        ledger.forget("r", actor="ann", reason="Asked for.")
        with ledger.run("clinic", run_id="r") as run:
            assert run.headers()["Runfold-Capture"] == "metadata"
