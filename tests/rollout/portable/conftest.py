import pytest

from runfold import Ledger
from runfold.rollout.targets import Clients
from tests.workflows.shop import POLICY, Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def settings():
    """Of the ledger."""
    return {}


@pytest.fixture
def ledger(clean_environment, tmp_path, settings):
    (tmp_path / "policy.cedar").write_text(POLICY)
    with Ledger(policy=tmp_path / "policy.cedar", **settings) as ledger:
        yield ledger


@pytest.fixture
def clients(ledger, provider, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"RUNFOLD_{name}_URL", provider.url)
        monkeypatch.setenv(f"RUNFOLD_{name}_API_KEY", "sk-test-0a1b2c3d4e5f6a7b8c9d0e1f")
    return Clients(ledger)
