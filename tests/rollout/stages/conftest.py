import functools

import pytest

from runfold import Ledger
from tests.rollout.stages.staging import put_at, write_folder
from tests.workflows.shop import POLICY, Shop


@pytest.fixture
def shop():
    shop = Shop()
    yield shop
    shop.released.set()


@pytest.fixture
def refund(shop):
    return shop.refund_tool()


@pytest.fixture
def folder(tmp_path, refund):
    return write_folder(tmp_path / "refunds", [refund])


@pytest.fixture
def surroundings(clean_environment, monkeypatch, tmp_path, provider):
    """The policy, and the scripted provider as every upstream."""
    (tmp_path / "policy.cedar").write_text(POLICY + '\npermit (principal, action == Action::"mcp_call", resource);')
    monkeypatch.setenv("RUNFOLD_POLICY", str(tmp_path / "policy.cedar"))
    for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"RUNFOLD_{name}_URL", provider.url)
        monkeypatch.setenv(f"RUNFOLD_{name}_API_KEY", "scripted-key-0a1b2c3d")


@pytest.fixture
def ledger(surroundings):
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def at(ledger, folder):
    return functools.partial(put_at, ledger, folder)
