import pytest

from tests.memory.kit import own_accounts


@pytest.fixture
def dev(device):
    """Each kind of `Device` in turn, with its accounts at zero."""
    with own_accounts(device) as opened:
        yield opened
