import contextlib

import pytest

from runfold.consumers.notifications import notifier
from tests.cli.conftest import cli  # noqa: F401
from tests.consumers.notifications.support import Inbox
from tests.log.kafka.conftest import start_worker  # noqa: F401
from tests.workflows.conftest import policy_file, shop  # noqa: F401


@pytest.fixture
def inbox():
    with contextlib.closing(Inbox()) as inbox:
        yield inbox


@pytest.fixture(autouse=True)
def prompt_and_patient(monkeypatch):
    """What a closed ledger has sent must not depend on the machine's load."""
    monkeypatch.setattr(notifier, "LOOK_EVERY_S", 0.05)
    monkeypatch.setattr(notifier, "CLOSE_S", 60)
