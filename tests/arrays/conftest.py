import gc

import pytest

from tests.arrays.kit import Bytes, Call
from vppacc import arrays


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
