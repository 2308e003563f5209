import pytest

from tests.server.serving import serving


@pytest.fixture
def gateway(ledger, provider):
    """The URL of a server on `ledger`, in front of `provider`."""
    with serving(ledger, provider.url) as url:
        yield url
