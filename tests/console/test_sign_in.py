"""Signing in at oidc-provider, and the API with its tokens. Two replicas take the requests in turn."""

import contextlib
import itertools
import json
import logging
import subprocess
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey, RSAKey
from playwright.sync_api import expect

import infra
from runfold import Ledger
from runfold.server.access import Access
from runfold.server.api import stream
from runfold.server.app import Server
from runfold.server.oidc import discovery, provider, sessions
from runfold.testing import Reply, ScriptedProvider
from runfold.upstreams import Upstreams
from runfold.workflows import ApprovalRequiredError, RunSuspendedError, tool
from tests.console.conftest import PATIENCE_MS, no_ambient_settings
from tests.console.test_console import button, confirm
from tests.server.npm import installed
from tests.server.serving import client_of, hosting, upstream_variables

AUDIENCE, SECRET, STATIC = "https://runfold.test/api", "s3cret+/:%", "s" * 20
ANN, CALL = "ann@example.com (oidc:ann)", "/openai/v1/chat/completions"
ACCOUNTS = {
    "ann": {"email": "ann@example.com", "email_verified": True, "groups": ["acme-leads", "globex-support"]},
    "eve": {"email": "ann@example.com", "email_verified": False, "groups": ["platform"]},
    "bob": {"email": "bob@example.com", "email_verified": True, "groups": ["<b>sales</b>"]},
    "wes": {"groups": ["apps"]},
    "robot": {"groups": ["platform"]},
}
CONFIG = """
issuer = "{issuer}/"
client_id = "runfold"
audience = "{audience}"
scopes = "email groups"
groups = [
    {{ name = "platform", role = "operator", tenants = "*" }},
    {{ name = "acme-leads", role = "operator", tenants = ["acme"] }},
    {{ name = "globex-support", role = "reader", tenants = ["globex"] }},
    {{ name = "auditors", role = "reader", tenants = "*" }},
    {{ name = "apps", role = "writer", tenants = ["globex"] }},
]
"""


@tool("write", key="order", reconcile=lambda operation: None)
def refund(order: str) -> dict[str, str]:
    """Refunds an order."""
    return {"id": order}


@contextlib.contextmanager
def issuing(folder, **given):
    command = ["node", folder / "provider.mjs", json.dumps(given | {"secret": SECRET, "accounts": ACCOUNTS})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Issuer ")).split()[1]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def company(tmp_path_factory, postgres_server, postgres_template):
    folder, replicas = installed("oidc_node", tmp_path_factory), []
    key, turns = RSAKey.generate_key(2048, {"kid": "first"}), itertools.count()

    async def balancer(scope, receive, send):
        if scope["type"] == "http":
            await replicas[next(turns) % 2](scope, receive, send)

    with contextlib.ExitStack() as stack:
        stack.enter_context(no_ambient_settings())
        for module in (discovery, provider):  # The machine may be busy.
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(module, "TIMEOUT_S", 60)
        database_url = stack.enter_context(infra.fresh_database(postgres_server, postgres_template))
        ledgers, upstream = stack.enter_context(contextlib.ExitStack()), stack.enter_context(ScriptedProvider())
        url = stack.enter_context(hosting(balancer))
        issuer = stack.enter_context(issuing(folder, redirect=f"{url}/auth/callback", keys=[key.as_dict(private=True)]))
        (folder / "oidc.toml").write_text(CONFIG.format(issuer=issuer, audience=AUDIENCE))
        (folder / "policy.cedar").write_text("permit (principal, action, resource) when { context.approved };")
        settings = {"dir": folder / "ledger", "database_url": database_url, "policy": folder / "policy.cedar"}
        settings |= {"oidc": folder / "oidc.toml", "oidc_client_secret": SECRET, "console_url": url}
        ledger = ledgers.enter_context(Ledger(**settings))
        upstreams = Upstreams.from_environment(upstream_variables(upstream.url))
        replicas += [Server(ledger, upstreams, Access(f"{STATIC}:operator::bea")) for _ in range(2)]
        yield SimpleNamespace(
            url=url, issuer=issuer, key=key, ledger=ledger, upstream=upstream, upstreams=upstreams, settings=settings
        )


def asked(company, run_id, tenant, principal="agent"):
    """Returns the id of the approval that a new run waits for."""
    with (
        contextlib.suppress(ApprovalRequiredError, RunSuspendedError),
        company.ledger.run("refunds", run_id=run_id, tenant=tenant, principal=principal, consequential=True),
    ):
        refund(run_id)
    company.ledger.wait(run_id)
    return client_of(company.url, STATIC).get("/api/approvals", params={"run_id": run_id}).json()["items"][0]["id"]


def answer_for(client, account, address=""):
    """Signs in at the provider, and returns the address to which that sends the browser back."""
    form = client.get("/auth/sign-in", params={"next": address}, follow_redirects=True)
    resume = client.post(form.url, data={"account": account}).headers["location"]
    return client.get(resume).headers["location"]


def visitor(company):
    return httpx2.Client(base_url=company.url, headers={"Runfold-Console": "1"}, timeout=60)


def signed_in(company, account, tenant=None):
    client = visitor(company)
    assert client.get(answer_for(client, account)).status_code == 303
    client.headers.update({"Runfold-Tenant": tenant} if tenant else {})
    return client


def grant(client, approval_id, **more):
    return client.post("/api/approvals/grant", json={"id": approval_id, "reason": "Fine.", **more})


def minted(company, key=None, header=None, **claims):
    """A token as the provider would sign it, but for what is given."""
    usual = {"iss": company.issuer, "aud": AUDIENCE, "sub": "ann", "exp": time.time() + 600, "groups": ["platform"]}
    claims = {name: value for name, value in (usual | claims).items() if value is not None}
    header = {"alg": "RS256", "kid": "first"} | (header or {})
    return jwt.encode(header, claims, key or company.key, algorithms=[header["alg"]])


def bearing(company, bearer, token=None, **headers):
    client = client_of(company.url, token, **headers)
    client.headers["Authorization"] = f"Bearer {bearer}"
    return client


def issued(company, audience=AUDIENCE):
    asking = {"grant_type": "client_credentials", "resource": audience, "client_id": "robot", "client_secret": SECRET}
    return httpx2.post(f"{company.issuer}/token", data=asking, timeout=60).json()["access_token"]


@pytest.fixture
def page(browser, company):
    with browser.new_context(base_url=f"{company.url}/console/") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
        assert errors == []


def enter(page, account):
    page.get_by_label("Account").fill(account)
    page.get_by_label("Account").press("Enter")


def test_a_link_survives_signing_in_and_a_grant_names_the_person(company, page):
    run_id = "order 7/é&x=1"
    approval_id = asked(company, run_id, "acme")
    asked(company, "theirs", "globex")
    page.goto(address := f"{company.url}/console/approvals?{urlencode({'run': run_id})}")
    button(page, "Sign in with your company account").click()
    enter(page, "ann")

    button(page, "Grant").click()
    assert page.url == address
    confirm(page, "Grant", "It is lost.")
    assert company.ledger.approvals.get(approval_id).actor == ANN
    [cookie] = [each for each in page.context.cookies() if each["name"].startswith("runfold")]
    assert (cookie["name"], cookie["httpOnly"], cookie["sameSite"]) == ("runfold-session", True, "Lax")

    page.goto("approvals?run=theirs")
    expect(page.get_by_label("Act for")).to_have_value("globex")
    expect(button(page, "Grant")).to_be_disabled()
    page.get_by_label("Act for").select_option("acme")
    expect(page.get_by_text("operator · acme")).to_be_visible()
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(page.get_by_role("table", name="Runs")).to_contain_text("order 7")
    expect(page.get_by_role("table", name="Runs")).not_to_contain_text("theirs")

    with company.ledger.run("chat", run_id="live", tenant="acme"):
        company.ledger.flush()
        with page.expect_response(lambda response: "/runs/live/stream" in response.url) as followed:
            page.goto("run?id=live")
        assert followed.value.status == 200

    button(page, "Sign out").click()
    expect(button(page, "Sign in with your company account")).to_be_visible()
    copied = {"Cookie": f"runfold-session={cookie['value']}"}
    assert [visitor(company).get("/api/session", headers=copied).status_code for _ in range(2)] == [401, 401]


def test_a_person_in_no_mapped_group_is_told_why_and_can_use_another_account(company, page):
    page.goto("approvals")
    button(page, "Sign in with your company account").click()
    enter(page, "bob")
    expect(page.get_by_role("alert")).to_contain_text("None of their groups ('<b>sales</b>') is mapped")
    assert [each for each in page.context.cookies() if each["name"].startswith("runfold")] == []

    page.get_by_role("link", name="Sign in again").click()
    enter(page, "ann")
    expect(page.get_by_role("heading", name="Approvals")).to_be_visible()


@pytest.mark.parametrize(("account", "status", "cause"), [("wes", 403, "is a writer"), ("?", 401, "access_denied")])
def test_others_who_get_no_session(company, account, status, cause):
    client = visitor(company)
    refused = client.get(answer_for(client, account))
    assert (refused.status_code, cause in refused.text, client.get("/api/session").status_code) == (status, True, 401)


@pytest.mark.parametrize("address", ["//evil.test", "https://evil.test", "../../x", "\\evil.test", "runs/../..", "\n"])
def test_signing_in_leads_only_to_the_console(company, address):
    client = visitor(company)
    assert client.get(answer_for(client, "ann", address)).headers["location"] == f"{company.url}/console/"


def test_an_answer_holds_once_and_only_in_the_browser_that_asked(company):
    client = visitor(company)
    answer = answer_for(client, "ann")
    cookies = httpx2.Cookies(client.cookies)
    assert visitor(company).get(answer).status_code == 400
    assert client.get(answer).status_code == 303
    client.cookies = cookies
    assert "invalid_grant" in client.get(answer).text


@pytest.mark.parametrize(("part", "cause"), [(0, "nonce"), (1, "invalid_grant")])
def test_the_nonce_and_the_verifier_must_be_those_that_were_sent(company, part, cause):
    client = visitor(company)
    answer = answer_for(client, "ann")
    name = f"runfold-attempt-{dict(parse_qsl(urlsplit(answer).query))['state']}"
    parts = client.cookies[name].split(":")
    parts[part] = "x" * 64
    refused = visitor(company).get(answer, headers={"Cookie": f"{name}={':'.join(parts)}"})
    assert (refused.status_code, cause in refused.text) == (401, True)


def test_on_https_cookies_are_secure_and_for_the_host_alone(company, tmp_path):
    settings = company.settings | {"console_url": "https://runfold.test", "dir": tmp_path, "database_url": None}
    with Ledger(**settings) as ledger, hosting(Server(ledger, company.upstreams, Access(None, STATIC))) as url:
        cookie = httpx2.get(f"{url}/auth/sign-in", timeout=60).headers["set-cookie"]
        assert cookie.startswith("__Host-runfold-")
        assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/"} <= set(cookie.split("; "))
        assert client_of(url, token=None).post(CALL, json={}).status_code == 401
        assert client_of(url, token=STATIC).get("/api/session").status_code == 401  # There is no local operator.


def test_another_site_cannot_use_a_session(company):
    client, approval_id = signed_in(company, "ann", "acme"), asked(company, "forged", "acme")
    for site in ("cross-site", "same-site"):
        assert client.get("/api/runs", headers={"Sec-Fetch-Site": site}).status_code == 403
    del client.headers["Runfold-Console"]
    assert (grant(client, approval_id).status_code, client.post("/auth/sign-out").status_code) == (403, 403)
    assert "access-control-allow-origin" not in client.options("/api/approvals/grant").headers
    assert company.ledger.approvals.get(approval_id).state == "open"


def test_a_session_expires(company, monkeypatch):
    client = signed_in(company, "ann")
    for hours, status in ((7.9, 200), (8.01, 401)):
        monkeypatch.setattr(sessions, "time", SimpleNamespace(time=lambda hours=hours: time.time() + hours * 3600))
        assert client.get("/api/session").status_code == status


def test_signing_out_ends_an_open_stream(company, monkeypatch):
    monkeypatch.setattr(stream, "RECHECK_S", 0.05)
    client = signed_in(company, "ann", "acme")
    with company.ledger.run("chat", run_id="followed", tenant="acme"):
        pass
    assert '"run_id":"followed"' in client.get("/api/runs/followed/stream").text.replace(" ", "")
    with client.stream("GET", "/api/runs/not-begun/stream") as response:
        assert (response.status_code, client.post("/auth/sign-out").status_code) == (200, 204)
        with pytest.raises(httpx2.RemoteProtocolError):
            response.read()


@pytest.mark.parametrize("groups", [["acme-leads", "globex-support", "apps"], ["acme-leads", "auditors"]])
def test_a_role_stays_in_its_tenant(company, groups):
    token, approval_id = minted(company, groups=groups), asked(company, f"kept-{groups[1]}", "globex")

    def status(**headers):
        return grant(bearing(company, token, **headers), approval_id).status_code

    is_auditor = "auditors" in groups
    assert [status(), status(tenant="acme"), status(tenant="globex")] == [403 if is_auditor else 400, 404, 403]
    assert bearing(company, token, tenant="initech").get("/api/runs").status_code == (200 if is_auditor else 403)
    assert bearing(company, token, tenant="acme").get("/api/runs?tenant=globex").status_code == 403
    assert bearing(company, token, tenant="globex").get(f"/api/runs/kept-{groups[1]}").status_code == 200
    assert company.ledger.approvals.get(approval_id).state == "open"


def test_the_actor_is_the_verified_person_and_no_other(company):
    ann, eve, static = signed_in(company, "ann", "acme"), signed_in(company, "eve"), client_of(company.url, STATIC)
    approval_id, score = asked(company, "judged", "acme"), {"name": "good", "value": True}
    assert grant(eve, approval_id, actor=ANN).status_code == 400
    assert grant(eve, approval_id).json()["actor"] == "oidc:eve"
    for client, actor in ((ann, "bea"), (eve, ANN), (static, ANN), (static, "OIDC\uff1aann")):
        assert client.post("/api/runs/judged/scores", json=score | {"actor": actor}).status_code == 403
    for client in (ann, static):
        assert client.post("/api/runs/judged/scores", json=score).status_code == 204
    assert ann.post("/api/runs/judged/verdict", json={"verdict": "rejected"}).status_code == 204
    view = ann.get("/api/runs/judged").json()
    assert ({each["actor"] for each in view["scores"]}, view["verdicts"][0]["actor"]) == ({ANN, "bea"}, ANN)


@pytest.mark.parametrize(
    ("account", "principal"),
    [("ann", "Ann@Example.com"), ("ann", "ann"), ("ann", "oidc:ann"), ("eve", "ann@example.com")],
)
def test_nobody_grants_their_own_request(company, account, principal):
    approval_id = asked(company, f"own-{account}-{principal}", "acme", principal)
    assert "someone else must grant it" in grant(signed_in(company, account, "acme"), approval_id).text


def test_the_api_takes_the_providers_access_token(company):
    token = issued(company)
    for client in (bearing(company, token), client_of(company.url, token)):
        assert client.get("/api/session").json()["name"] == "oidc:robot"
    assert bearing(company, issued(company, "https://other.test")).get("/api/session").status_code == 401


def test_a_token_is_checked_in_every_part(company):
    now, good = time.time(), minted(company)
    public = OctKey.import_key(json.dumps(company.key.as_dict()))
    bad = {
        "signature": minted(company, RSAKey.generate_key(2048)),
        "claims changed": ".".join([*minted(company, sub="bob").split(".")[:2], good.split(".")[2]]),
        "no algorithm": f"eyJhbGciOiJub25lIn0.{good.split('.')[1]}.",
        "public key as a secret": minted(company, public, {"alg": "HS256"}),
        "other kind of key": minted(company, ECKey.generate_key("P-256"), {"alg": "ES256"}),
        "unknown key": minted(company, header={"kid": "second"}),
        "issuer": minted(company, iss="https://other.test"),
        "audience": minted(company, aud="other"),
        "ID token": minted(company, aud="runfold"),
        "ID token for both": minted(company, aud=["runfold", AUDIENCE], at_hash="x"),
        "expired": minted(company, exp=now - 61),
        "endless": minted(company, exp=None),
        "not yet": minted(company, nbf=now + 600),
        "bound": minted(company, cnf={"jkt": "x"}),
        "garbage": "a" * 64 + ".b.c",
    }
    statuses = {name: client_of(company.url, token).get("/api/session").status_code for name, token in bad.items()}
    assert statuses == dict.fromkeys(bad, 401)
    assert client_of(company.url, good).get("/api/session").status_code == 200
    assert "sent no claim groups" in bearing(company, minted(company, groups=None)).get("/api/runs").text


def test_no_credential_reaches_a_provider_or_a_log(company, caplog):
    caplog.set_level(logging.DEBUG, "runfold")
    company.upstream.responder = lambda request: Reply("Hello")
    token, theirs, body = issued(company), issued(company, "https://models.test"), {"model": "m", "messages": []}
    cookies = {"Cookie": f"a=1; runfold-session={signed_in(company, 'eve').cookies['runfold-session']}; b=2"}
    answers = [
        bearing(company, token, run="leak").post(CALL, json=body, headers=cookies),
        bearing(company, token, token=STATIC, run="leak").post(CALL, json=body),
        client_of(company.url, token, run="leak").post(f"{CALL}?key={token}", json=body, headers={"x-api-key": token}),
        bearing(company, theirs, token=token, run="leak").post(CALL, json=body),
        visitor(company).post(CALL, json=body, headers=cookies),
    ]
    sent = company.upstream.requests
    assert [each.status_code for each in answers] == [200, 200, 200, 200, 401]
    assert (sent[0].headers["cookie"], sent[3].headers["authorization"]) == ("a=1; b=2", f"Bearer {theirs}")
    view = company.ledger.wait("leak")
    assert token not in f"{[vars(each) for each in sent]} {caplog.text} {view.model_dump_json()}"
    assert {each.principal for each in view.entries} == {"oidc:robot", "bea"}
