"""Reading and summing Zarr arrays over HTTP, from a server that adds 50 ms to each request."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

from tests.benchmarks.array_codecs import (
    CHUNKS,
    CORES,
    WITH_ZARRS,
    ZSTD,
    race,
    slab_total,
    volume,
    write_zarr,
)
from tests.benchmarks.harness import benchmark, require

DELAY_S = 0.05
IN_FLIGHT = 128
ZARRS_THREADS = 64


@contextlib.contextmanager
def serving(folder, delay_s):
    command = [sys.executable, Path(__file__).with_name("_slow_server.py"), folder, str(delay_s)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1"),
    ):
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


def open_zarr(url):
    zarr, obstore = require("zarr"), require("obstore")
    http = obstore.store.HTTPStore(url, client_options={"allow_http": True})
    return zarr.open_array(zarr.storage.ObjectStore(http, read_only=True), mode="r")


@cache
def open_with_zarrs(url):
    """In a process of its own: each request takes one of its threads, whose number is set once."""
    os.environ["RAYON_NUM_THREADS"] = str(ZARRS_THREADS)
    names = "chunk_concurrent_minimum", "chunk_concurrent_maximum"
    options = {f"codec_pipeline.{name}": ZARRS_THREADS for name in names}
    with require("zarr").config.set(WITH_ZARRS | options), warnings.catch_warnings(action="ignore"):
        return open_zarr(url)


def zarrs_total(url, rows, threads):
    return slab_total(open_with_zarrs(url), rows, threads)


def peers_at(url, rows, process):
    """Each with some slabs under way and with many, of which the better counts."""
    tensorstore = require("tensorstore")
    context = tensorstore.Context({"http_request_concurrency": {"limit": IN_FLIGHT}})
    opening = tensorstore.open({"driver": "zarr3", "kvstore": url}, context=context)
    totals = {
        "zarr": partial(slab_total, open_zarr(url)),
        "zarrs": lambda *args: process.submit(zarrs_total, url, *args).result(),
        "TensorStore": partial(slab_total, opening.result()),
    }
    return {
        (name, f"on {threads} threads"): partial(total, rows, threads)
        for name, total in totals.items()
        for threads in (2 * CORES, 8 * CORES)
    }


@benchmark
def zarr_over_http(bench):
    zarr, *_ = map(require, ["zarr", "zarrs", "obstore"])
    items = volume(bench)
    layouts = {
        "chunks of 32³ in shards": ((32, 32, 32), (64, 256, 256)),
        "chunks of 16x256x256": (CHUNKS, None),
    }
    with (
        serving(bench.folder, bench.size(DELAY_S, toy=0)) as root,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        zarr.config.set({"async.concurrency": IN_FLIGHT}),
    ):
        for number, (name, (chunks, shards)) in enumerate(layouts.items()):
            write_zarr(bench.folder / str(number), items, ZSTD, chunks, shards)
            peers = peers_at(url := f"{root}/{number}/", (shards or chunks)[0], process)
            yield race(bench, name, items, open_zarr(url), peers, at_least=1)
