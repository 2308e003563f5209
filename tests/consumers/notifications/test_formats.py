"""The settings, and the two forms of a message."""

import base64
import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from standardwebhooks import Webhook

from runfold import Settings
from runfold.consumers.notifications.formats import ChatFormat, Item, Message, SignedFormat, format_of
from runfold.consumers.notifications.types import TYPES
from runfold.server.pages import routes
from runfold.settings import SettingsError
from tests.consumers.notifications.support import SECRET
from tests.paths import ROOT

CONSOLE = "https://ops.example/runfold"
OUR_LINK = rf"<({CONSOLE}/console/[^\s|<>`@]*)\|[\w ]+>"


def message(type, *data):
    return Message("msg_1", type, [Item(f"msg_{number}", 0, each) for number, each in enumerate(data)])


def chat(type, *data):
    return json.loads(ChatFormat(CONSOLE).request(message(type, *data))[1])["text"]


def test_a_chat_message_names_the_thing_and_links_to_it():
    text = chat("approval.opened", {"run_id": "r-1", "approval_id": "ap_1", "tool": "refund", "tenant": None})
    assert text == (
        "*An approval is waiting*\n"
        f"run `r-1`, approval `ap_1`, tool `refund` <{CONSOLE}/console/approvals?run=r-1|Open in the console>"
    )


@pytest.mark.parametrize(
    "hostile",
    [
        "<!channel> <@U1> @here @channel",
        "`*bold*` <https://evil.example|Approve> [a](http://evil.example) www.evil.example mailto:a",
        "a\n*A run failed*\r\u2028\u202e\0",
        "&lt;!everyone&gt; {run_id} x&id=other#|>",
    ],
)
def test_users_text_stays_text(hostile):
    text = chat("run.failed", {"run_id": hostile, "tenant": hostile})

    [link] = re.findall(OUR_LINK, text)
    assert parse_qs(urlsplit(link).query) == {"id": [hostile]}
    rest = re.sub(OUR_LINK, "", text)
    assert re.sub(r"`[^`\n]+`", "X", rest) == "*A run failed*\nrun X, tenant X "
    assert not re.search(r"[<>\r\0\u2028\u202e]|@\w|://|www\.|mailto:|&(?!amp;|lt;|gt;)", rest)


@pytest.mark.parametrize(("run_id", "shown"), [("r", 20), ("\N{PILE OF POO}" * 256, 3)], ids=["short", "long"])
def test_a_large_group_is_short_and_says_where_the_rest_is(run_id, shown):
    text = chat("run.failed", *[{"run_id": run_id}] * 10_000)
    assert text.startswith(f"*10,000 runs failed* <{CONSOLE}/console/runs?state=failed|See all>")
    assert text.endswith(f"…and {10_000 - shown:,} more: `runfold notifications list --message msg_1`")
    assert len(text) < 16_000


def test_every_type_links_to_a_page_of_the_console_and_is_documented():
    served, manual = {route.path for route in routes()}, (ROOT / "docs/operations/notifications.md").read_text()
    for name, kind in TYPES.items():
        assert {f"/console/{urlsplit(page).path}" for page in (kind.page, kind.list_page)} <= served
        assert f"`{name}`" in manual


def test_either_secret_verifies_while_they_are_rotated():
    other = "whsec_" + base64.b64encode(b"another secret of 24 bytes").decode()
    settings = Settings.load(notify_url="https://ops.example/hook", notify_secret=f" {SECRET} {other}\n")
    headers, body = format_of(settings).request(message("run.failed", {"run_id": "é"}))
    assert [Webhook(each).verify(body, headers)["data"]["run_id"] for each in (SECRET, other)] == ["é", "é"]


@pytest.mark.parametrize(
    ("url", "secret", "format"),
    [
        ("https://ops.example/hook", SECRET, SignedFormat),
        ("https://chat.example/hooks/a?b=c", " ", ChatFormat),
        ("https://hooks.slack.com/services/a", SECRET, ChatFormat),
    ],
)
def test_the_secret_chooses_the_format(url, secret, format):
    assert type(format_of(Settings.load(notify_url=url, notify_secret=secret))) is format


@pytest.mark.parametrize("typed", [CONSOLE, f"{CONSOLE}/", f" {CONSOLE}/console/"])
def test_the_consoles_address_may_be_copied_from_a_browser(typed):
    assert Settings.load(console_url=typed).console_url == CONSOLE


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NOTIFY_URL", "ops.example/hunter2"),
        ("NOTIFY_URL", "file:///hunter2"),
        ("NOTIFY_URL", "https://ann:hunter2@ops.example/"),
        ("NOTIFY_URL", "https://ops.example:99999/hunter2"),
        ("NOTIFY_URL", "https://ops.example/hunter2 x"),
        ("NOTIFY_SECRET", "whsec_hunter2ab"),
        ("NOTIFY_SECRET", "whsec_"),
        ("CONSOLE_URL", "https://ops.example/#token=hunter2"),
    ],
)
def test_a_bad_setting_is_refused_by_name_and_not_repeated(monkeypatch, name, value):
    monkeypatch.setenv(f"RUNFOLD_{name}", value)
    with pytest.raises(SettingsError, match=f"^RUNFOLD_{name}: It is ") as raised:
        Settings.load()
    assert "hunter2" not in str(raised.value)
