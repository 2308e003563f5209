import pytest

from runfold import Ledger
from tests.handlers.desk import Desk
from tests.log.kafka.conftest import served  # noqa: F401
from tests.workflows.conftest import policy_file  # noqa: F401


@pytest.fixture
def ledger(clean_environment, policy_file):  # noqa: F811
    with Ledger(policy=policy_file) as ledger:
        yield ledger


@pytest.fixture
def desk(ledger):
    return Desk(ledger)


@pytest.fixture(params=["embedded", "kafka"])
def any_desk(request, clean_environment, policy_file, tmp_path):  # noqa: F811
    """Embedded, then on Kafka and PostgreSQL with a worker."""
    settings = request.getfixturevalue("served").model_dump(exclude_unset=True) if request.param == "kafka" else {}
    with Ledger(**settings | {"policy": policy_file, "dir": tmp_path / "ledger"}) as ledger:
        yield Desk(ledger)
