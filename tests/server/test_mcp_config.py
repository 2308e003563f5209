"""The file in RUNFOLD_MCP."""

import pytest

from runfold import Ledger
from runfold.server.access import Access
from runfold.server.app import Server
from runfold.server.mcp.config import load_servers
from runfold.settings import SettingsError
from runfold.upstreams import Upstreams
from runfold.util.config_files import FileError

GOOD = """[servers.shop]
command = ["shop", "$${LITERAL}"]
env = { SHOP_KEY = "${KEY}" }
reads = ["status"]

[servers.shop.writes.refund]
key = "order"
reconcile = { tool = "refunds", found = { order = "$order" } }
"""
ANOTHER = '[servers.other]\ncommand = ["other"]\nreads = { status = {} }\n'


def tools_in(path, text):
    path.write_bytes(text.encode())
    servers = load_servers(path, {"KEY": "a-key"})
    return {name: [(tool.__name__, tool.writes) for tool in tools] for name, tools in servers.items()}


def test_a_file_from_windows_is_read_and_a_tool_can_be_renamed(tmp_path):
    text = "\ufeff" + (GOOD + ANOTHER.replace("{} ", '{ name = "theirs" } ')).replace("\n", "\r\n")
    tools = tools_in(tmp_path / "mcp.toml", text)
    assert tools == {"shop": [("status", False), ("refund", True)], "other": [("theirs", False)]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "servers: It is missing."),
        (GOOD.replace("reads", "read"), "servers.shop.read: There is no such field. Did you mean reads?"),
        (GOOD.replace('["status"]', '"status"'), "servers.shop.reads: It is 'status'. Write a list of names"),
        (GOOD.replace("{KEY}", "{UNSET}"), "servers.shop.env.SHOP_KEY: The environment variable UNSET is not set."),
        (GOOD.replace("env =", "headers ="), "servers.shop.headers: It is not for a command."),
        (GOOD.replace("env =", 'url = "x"\nenv ='), "servers.shop: A server has either a `command` or a `url`."),
        (GOOD.replace("servers.shop", 'servers."a/b"'), "servers.a/b: The name is part of a URL."),
        (GOOD.replace('key = "order"', ""), "servers.shop.writes.refund.key: It is missing."),
        (GOOD.partition("reconcile")[0], "servers.shop.writes.refund: A write needs `reconcile` or `postcondition`"),
        (GOOD + "timeout = 0", "servers.shop.writes.refund: Timeout and settle are seconds."),
        (GOOD.replace('["status"]', '["refund"]'), "servers.shop: The tool refund is a write"),
        (GOOD + 'rejected = ""', "servers.shop.writes.refund.rejected: '' names no error. Give an error's first"),
        (GOOD + ANOTHER, "servers.other: servers.shop has a tool status too"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, text, said):
    with pytest.raises(FileError) as raised:
        tools_in(path := tmp_path / "mcp.toml", text)
    assert str(raised.value).startswith(f"{path}: {said}")


def test_an_upstream_cannot_be_named_mcp_as_well(tmp_path):
    upstreams = Upstreams.from_environment({"RUNFOLD_UPSTREAM_MCP_URL": "http://models.example"})
    with Ledger(mcp=tmp_path / "mcp.toml") as ledger, pytest.raises(SettingsError, match="the name is taken"):
        Server(ledger, upstreams, Access(None))
