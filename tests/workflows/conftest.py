import pytest

from runfold import Ledger
from tests.workflows.shop import POLICY, Shop


@pytest.fixture
def shop():
    shop = Shop()
    yield shop
    shop.released.set()


@pytest.fixture
def policy_file(tmp_path):
    path = tmp_path / "policy.cedar"
    path.write_text(POLICY)
    return path


@pytest.fixture
def ledger(clean_environment, policy_file):
    with Ledger(policy=policy_file) as ledger:
        yield ledger


@pytest.fixture
def any_ledger(clean_environment, policy_file, database_url):
    """On SQLite, then on PostgreSQL."""
    with Ledger(policy=policy_file, database_url=database_url) as ledger:
        yield ledger
