"""The ways in which a user opens a remote array, and the arrays that the tests read."""

import traceback
from datetime import timedelta

import numpy as np
import pytest

from tests.arrays import kit
from tests.arrays.remote.servers import KEY, SECRET
from vppacc import arrays

ITEMS = kit.values((16, 24), "i4")
QUICKLY = {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1)}}
OVER_HTTP = ["URL", "obstore", "fsspec"]
OVER_S3 = ["S3 URL", "s3fs"]
UNKNOWN_CODEC = {"compressors": {"name": "numcodecs.bz2", "configuration": {}}}
LAYOUTS = {
    "chunks": {},
    "shards": {"shards": (8, 24)},
    "unknown codec": UNKNOWN_CODEC,
    "unknown codec in shards": {"shards": (8, 24), **UNKNOWN_CODEC},
}


def write(server, layout="chunks", items=ITEMS, chunks=(4, 6), **options):
    """Returns the array, open in its folder."""
    return kit.write_zarr(server.folder / "a", items, chunks, **LAYOUTS[layout] | options)


def s3_options(server, secret=SECRET):
    credentials = {"access_key_id": KEY, "secret_access_key": secret}
    return {"endpoint": server.url, "region": "us-east-1", "retry_config": QUICKLY, **credentials}


def open_remote(server, way="URL"):
    zarr, url, path = pytest.importorskip("zarr"), f"{server.url}/a", f"s3://{server.folder.name}/a"
    if way == "URL":
        return arrays.open(url, storage_options={"retry_config": QUICKLY})
    if way == "S3 URL":
        return arrays.open(path, storage_options=s3_options(server))
    if way == "obstore":
        options = {"client_options": {"allow_http": True}, "retry_config": QUICKLY}
        http = pytest.importorskip("obstore").store.HTTPStore(server.url, **options)
        return arrays.open(zarr.open_array(zarr.storage.ObjectStore(http), path="a", mode="r"))
    if way == "s3fs":
        pytest.importorskip("s3fs")
        options = {"endpoint_url": server.url, "key": KEY, "secret": SECRET}
        options["config_kwargs"] = {"region_name": "us-east-1", "retries": {"max_attempts": 0}}
        array = zarr.open_array(path, mode="r", storage_options=options)
        array.store.fs.retries = 2
        return arrays.open(array)
    need_fsspec()
    return arrays.open(zarr.open_array(url, mode="r"))


def need_fsspec():
    for name in "fsspec", "aiohttp", "requests":
        pytest.importorskip(name)


def all_that_it_says(error):
    """With the errors behind it, even those that a traceback leaves out."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception_only(error)) + repr(error)
    return own + all_that_it_says(error.__cause__) + all_that_it_says(error.__context__)


def noise(shape):
    return np.random.default_rng(0).integers(1, 256, shape, np.uint8)
