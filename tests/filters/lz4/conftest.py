import pytest

from vppacc.filters import lz4

BATCH_SIZE = 128 << 10  # so that small files take several iterations


@pytest.fixture
def device(device):
    if device == "cpu":
        pytest.importorskip("lz4")
    return device


@pytest.fixture
def compressor(device):
    with lz4.Compressor(device, batch_size=BATCH_SIZE) as acc:
        yield acc


@pytest.fixture
def decompressor(device):
    with lz4.Decompressor(device, batch_size=BATCH_SIZE) as acc:
        yield acc
