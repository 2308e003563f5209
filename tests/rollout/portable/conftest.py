import shutil

import pytest

from runfold import Ledger
from runfold.projections.database import Database
from runfold.rollout.targets import Clients
from tests.workflows.shop import POLICY, Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def settings():
    """Of the ledger."""
    return {}


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    """An empty database. Copying it is quicker than making one."""
    path = tmp_path_factory.mktemp("portable") / "empty.db"
    database = Database(f"sqlite:///{path}")
    with database.transaction():
        pass
    database.close()
    return path


@pytest.fixture
def ledger(clean_environment, tmp_path, settings, migrated):
    url = f"sqlite:///{shutil.copy(migrated, tmp_path)}"
    (tmp_path / "policy.cedar").write_text(POLICY)
    with Ledger(policy=tmp_path / "policy.cedar", database_url=url, **settings) as ledger:
        yield ledger


@pytest.fixture
def clients(ledger, provider, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"RUNFOLD_{name}_URL", provider.url)
        monkeypatch.setenv(f"RUNFOLD_{name}_API_KEY", "sk-test-0a1b2c3d4e5f6a7b8c9d0e1f")
    return Clients(ledger)
