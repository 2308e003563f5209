import shutil
from pathlib import Path

import certifi
import pytest

from runfold import Ledger
from tests.rollout.routing.world import World
from tests.workflows.conftest import policy_file, shop  # noqa: F401


@pytest.fixture(scope="session")
def empty_ledger(tmp_path_factory):
    """Copying it costs less than making its tables for each test."""
    folder = tmp_path_factory.mktemp("empty")
    with Ledger(dir=folder, kafka=None, database_url=None) as ledger:
        ledger.runs()
    return folder


@pytest.fixture
def ledger(clean_environment, policy_file, empty_ledger, tmp_path):  # noqa: F811
    shutil.copytree(empty_ledger, tmp_path / ".runfold")
    with Ledger(policy=policy_file) as ledger:
        yield ledger


@pytest.fixture
def world(ledger, provider, tmp_path, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"RUNFOLD_{name}_URL", provider.url)
        monkeypatch.setenv(f"RUNFOLD_{name}_API_KEY", "test-key-0a1b2c3d")
    # Nothing here uses TLS, and each client would load all the authorities.
    first, end, _ = Path(certifi.where()).read_text("utf-8").partition("-----END CERTIFICATE-----")
    (tmp_path / "one.pem").write_text(first + end, "utf-8")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "one.pem"))
    return World(ledger, provider, tmp_path)
