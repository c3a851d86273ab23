import gc

import pytest

from tests.arrays.kit import Bytes, Call
from vppacc import arrays
from vppacc.codecs.zstd import ZSTD


@pytest.fixture
def device(device):
    if device == "cpu":
        pytest.importorskip("lz4")
    return device


@pytest.fixture
def acc(device):
    with Bytes(device) as acc:
        yield acc


def _job_on(device, job):
    with Call(device) as acc:
        yield lambda function, *args, **kwargs: job(acc, *args, function=function, **kwargs)


@pytest.fixture
def run(device):
    """`map_blocks` with a function in the accelerator's place."""
    yield from _job_on(device, arrays.map_blocks)


@pytest.fixture
def on_cpu():
    yield from _job_on("cpu", arrays.map_blocks)


@pytest.fixture
def reduce(device):
    yield from _job_on(device, arrays.reduce)


@pytest.fixture
def no_old_garbage():
    """Collecting an earlier test's dataset on one of our threads would wait for h5py's lock."""
    gc.collect()


@pytest.fixture(params=["as usual", "however little"])
def zstd_on_device(request, monkeypatch):
    """Sends even small zstd arrays to the device, in the second of two runs."""
    if request.param != "as usual":
        monkeypatch.setattr(ZSTD, "fewest_streams", lambda nbytes: 1)
