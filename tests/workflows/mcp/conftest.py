import json
import os
import signal
import sys
from contextlib import ExitStack

import pytest

from runfold.workflows import mcp_tools
from tests.workflows.mcp import server

POLICY = """
permit (principal, action in Action::"read", resource);
permit (principal, action in Action::"write", resource) when { context.amount <= 5000 || context.approved };
"""
CHECK = {"tool": "find", "arguments": {"reference": "$operation_id"}, "found": {"reference": "$operation_id"}}
REFUND = {"key": "order", "amount": "cents", "operation_id": "reference", "reconcile": CHECK}


class Shop:
    """Steers the stdio server in a folder of its own."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.set()

    def set(self, **state):
        (self.folder / "next.json").write_text(json.dumps(state))
        (self.folder / "next.json").replace(self.folder / "shop.json")

    def tools(self, refund=(), reads=("order",), **options):
        command, writes = [sys.executable, "-S", server.__file__], {"refund": REFUND | dict(refund)}
        tools = mcp_tools(command, cwd=self.folder, reads=reads, writes=writes, **options)
        self._stack.callback(tools.close)
        return tools

    def rows(self, name):
        return server.rows(self.folder / name)

    def sent(self, tool="refund"):
        return [each for each in self.rows("calls") if each["name"] == tool]

    def kill(self):
        os.kill(self.rows("starts")[-1]["pid"], signal.SIGKILL)


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop").mkdir()
    with ExitStack() as stack:
        yield Shop(tmp_path / "shop", stack)


@pytest.fixture
def policy_file(tmp_path):
    (tmp_path / "policy.cedar").write_text(POLICY)
    return tmp_path / "policy.cedar"
