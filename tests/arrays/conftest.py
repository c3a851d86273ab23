import pytest

from tests.arrays.kit import Bytes


@pytest.fixture
def device(device):
    if device == "cpu":
        pytest.importorskip("lz4")
    return device


@pytest.fixture
def acc(device):
    with Bytes(device) as acc:
        yield acc
