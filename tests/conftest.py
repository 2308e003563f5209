"""Fixtures for every test: a clean environment and a scripted provider."""

import os

import pytest

from runfold.testing import ScriptedProvider

AMBIENT_PREFIXES = ("RUNFOLD_", "OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No test sees the developer's settings, keys or proxies, or writes to their ledger."""
    for name in list(os.environ):
        is_ambient = name.upper().startswith(AMBIENT_PREFIXES) or name.upper() in PROXY_VARIABLES
        if is_ambient and not name.startswith("RUNFOLD_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / ".runfold"))


@pytest.fixture
def provider():
    with ScriptedProvider() as provider:
        yield provider
