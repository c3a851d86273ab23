import pytest

from tests.runtime.kit import Caller


@pytest.fixture
def acc(device):
    with Caller(device, ncu=2) as accelerator:
        yield accelerator
