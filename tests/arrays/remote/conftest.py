import os
import warnings

import pytest

from tests.arrays.kit import Bytes
from tests.arrays.remote.servers import Server, s3_server
from tests.arrays.remote.ways import OVER_S3


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """No proxy and no cloud account of the user's takes part, and retries do not take seconds."""
    pytest.importorskip("zarr"), pytest.importorskip("obstore")
    warnings.filterwarnings("ignore", "Numcodecs codecs are not in")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("vppacc.arrays._zarr.remote.by_fsspec._PAUSES_S", (0, 0))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(folder := tmp_path_factory.mktemp("s3")) as port:
        yield folder, port


@pytest.fixture
def way():
    return "URL"


@pytest.fixture
def server(request, way, tmp_path):
    folder, upstream = tmp_path, None
    if way in OVER_S3:
        buckets, upstream = request.getfixturevalue("s3")
        (folder := buckets / f"bucket{len(os.listdir(buckets))}").mkdir()
    with Server(folder, upstream) as server:
        yield server


@pytest.fixture
def cpu():
    """For what happens before any device takes part."""
    with Bytes("cpu") as acc:
        yield acc
