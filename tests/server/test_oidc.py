"""RUNFOLD_OIDC's file, and keys that rotate or cannot be had. tests/console/test_sign_in.py has the real provider."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey
from starlette.responses import JSONResponse

from runfold import Ledger
from runfold.producers.gateway.errors import GatewayError
from runfold.server.access import Access
from runfold.server.app import Server
from runfold.server.oidc import discovery
from runfold.server.oidc.config import load_config
from runfold.server.oidc.people import person_of
from runfold.server.oidc.provider import Provider
from runfold.settings import SettingsError
from runfold.upstreams import Upstreams
from runfold.util.config_files import FileError
from runfold.workflows.authority.principals import is_same_person, verified_name
from tests.server.serving import hosting, upstream_variables

CONFIG = """issuer = "https://id.test/realm"
client_id = "runfold"
audience = "api"

[[groups]]
name = "leads"
role = "operator"
tenants = ["acme", "globex"]
"""
KEYS = {name: ECKey.generate_key("P-256", {"kid": name}) for name in ("old", "new")}


@pytest.fixture
def config_of(tmp_path):
    def config_of(old="", new=""):
        (path := tmp_path / "oidc.toml").write_bytes(CONFIG.replace(old, new, -1 if old else 0).encode())
        return load_config(path)

    return config_of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("issuer", "\ufeffissuer"),
        ("/realm", "/realm/"),
        ("/realm", "/realm/.well-known/openid-configuration"),
        ('"operator"', '"Operator"'),
        ('"leads"', '" leads "'),
        ('["acme", "globex"]', '"acme, globex"'),
        ('"api"', '"api"\nscopes = "openid email profile"\nsession = "8 hours"'),
    ],
)
def test_the_file_as_people_type_it(config_of, old, new):
    assert config_of(old, new) == config_of()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("https:", "http:", "Write https://HOST"),
        ('"operator"', '"operators"', "Did you mean operator?"),
        ("tenants", "tenant", "Did you mean tenants?"),
        ('tenants = ["acme", "globex"]', "", r"groups\[1\].tenants: It is missing"),
        ('["acme", "globex"]', "[]", "It is empty"),
        ('"globex"', '"*"', "no patterns"),
        ('"api"', '"runfold"', "an audience of its own"),
        ('"api"', '"api"\nsession = 8', "with its unit"),
        ('"api"', '"api"\nclient_secret = "hush"', "^(?!.*hush).*RUNFOLD_OIDC_CLIENT_SECRET"),
    ],
)
def test_a_mistake_in_the_file_is_named(config_of, old, new, cause):
    with pytest.raises(FileError, match=cause):
        config_of(old, new)


def test_sessions_need_https(config_of, tmp_path):
    config_of()
    upstreams = Upstreams.from_environment(upstream_variables("http://127.0.0.1"))
    ledger = Ledger(oidc=tmp_path / "oidc.toml", console_url="http://runfold.test")
    with ledger, pytest.raises(SettingsError, match="it is https"):
        Server(ledger, upstreams, Access(None))


@pytest.mark.parametrize(
    ("claim", "claims"),
    [
        ("groups", {"groups": "leads"}),
        ("realm_access.roles", {"realm_access": {"roles": ["leads", 7, "other"]}}),
        ("https://example.com/groups", {"https://example.com/groups": ["leads"]}),
    ],
)
def test_groups_as_providers_send_them(config_of, claim, claims):
    config = config_of('"api"', f'"api"\ngroups_claim = "{claim}"')
    assert person_of(config, {"sub": "1"} | claims).groups == ["leads"]


def test_no_other_name_passes_for_a_verified_one():
    assert verified_name("1", "a@x.test (oidc:2)") == "oidc:1"
    assert verified_name("1) b@x.test (", None) == "oidc:1%29%20b@x.test%20%28"
    assert is_same_person(verified_name("auth0|1", "a@x.test"), verified_name("auth0|1", None))
    assert not is_same_person(verified_name("1", "a@x.test"), verified_name("2", "b@x.test"))
    with pytest.raises(SettingsError, match="would pass for"):
        Access(f"{'t' * 20}:operator::oidc\uff1aann")


@pytest.fixture
def issuer(config_of, monkeypatch):
    """Publishes `keys`, unless it `is_down`, and counts its `fetches`. `ask` gives the status for each key's token."""
    state = SimpleNamespace(keys=["old"], is_down=False, fetches=0, now=0.0, changes={})
    monkeypatch.setattr(discovery, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(discovery, "TIMEOUT_S", 60)  # The machine may be busy.

    async def app(scope, receive, send):
        if scope["type"] == "http":
            state.fetches += scope["path"] == discovery.DISCOVERY_PATH
            body = dict.fromkeys(("issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"), url)
            body |= {"keys": [KEYS[name].as_dict() for name in state.keys]} | state.changes
            await JSONResponse(body, 503 if state.is_down else 200)(scope, receive, send)

    async def status(name):
        claims = {"iss": url, "aud": "api", "sub": "1", "exp": time.time() + 600, "groups": ["leads"]}
        await provider.fetch_key_of(token := jwt.encode({"alg": "ES256", "kid": name}, claims, KEYS[name], ["ES256"]))
        try:
            provider.holder(token, {})
        except GatewayError as refusal:
            return refusal.status
        return 200

    async def statuses(names):
        return set(await asyncio.gather(*map(status, names)))

    with hosting(app) as url, asyncio.Runner() as runner:
        provider = Provider(config_of("https://id.test/realm", url), None, url)
        state.ask = lambda *names: runner.run(statuses(names))
        yield state


def test_a_new_key_is_fetched_once_and_a_withdrawn_one_lapses(issuer):
    assert (issuer.ask(*["old"] * 20), issuer.ask(*["new"] * 20), issuer.fetches) == ({200}, {401}, 1)
    issuer.keys, issuer.now = ["old", "new"], discovery.FETCH_GAP_S
    assert (issuer.ask(*["new"] * 20), issuer.ask("old"), issuer.fetches) == ({200}, {200}, 2)
    issuer.keys, issuer.now = ["new"], issuer.now + discovery.FRESH_S
    assert (issuer.ask("old"), issuer.ask("new"), issuer.fetches) == ({401}, {200}, 3)


def test_known_keys_serve_through_an_outage_for_a_day(issuer):
    issuer.is_down = True
    assert (issuer.ask("old"), issuer.ask("old"), issuer.fetches) == ({503}, {503}, 1)
    issuer.is_down, issuer.now = False, 100
    assert issuer.ask("old") == {200}
    issuer.is_down, issuer.now = True, 3600
    assert (issuer.ask("old"), issuer.ask("new")) == ({200}, {503})
    issuer.now = 101 + discovery.USABLE_S
    assert issuer.ask("old") == {503}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"issuer": "https://other.test"}, "calls itself"),
        ({"token_endpoint": "ftp://127.0.0.1"}, "token_endpoint is no https"),
        ({"keys": 7}, "TypeError"),
        ({"padding": "x" * discovery.MAX_DOCUMENT_BYTES}, "more than 1,048,576 bytes"),
    ],
)
def test_a_provider_that_answers_wrongly_lets_nobody_in(issuer, caplog, changes, cause):
    issuer.changes = changes
    assert issuer.ask("old") == {503}
    assert cause in caplog.text
