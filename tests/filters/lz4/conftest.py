from pathlib import Path

import pytest

from tests.filters.lz4.samples import DATA
from vppacc.filters import lz4

BATCH_SIZE = 128 << 10  # so that small files take several iterations


@pytest.fixture
def device(device):
    if device == "cpu":
        pytest.importorskip("lz4")
    return device


@pytest.fixture
def in_folder_with_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_bytes(DATA)


@pytest.fixture
def compressor(device):
    with lz4.Compressor(device, batch_size=BATCH_SIZE) as acc:
        yield acc


@pytest.fixture
def decompressor(device):
    with lz4.Decompressor(device, batch_size=BATCH_SIZE) as acc:
        yield acc
