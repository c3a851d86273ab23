"""A real Dask scheduler and worker processes, as users start them, on loopback only."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from distributed import Client

from tests.support import child_env

PATIENCE_S = 60
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextlib.contextmanager
def _dask(folder, *args):
    command = [sys.executable, "-m", "dask", *map(str, args), *_LOOPBACK]
    with open(folder / "dask.log", "a") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=child_env("cpu"), stdout=log, stderr=log, process_group=0
        )
    try:
        yield process
    finally:
        os.killpg(process.pid, 9)  # a nanny's children are in its group
        process.wait()


@contextlib.contextmanager
def cluster_of(workers, folder: Path, threads=1):
    """Yield a client. Everything works in `folder`, where the log is too."""
    folder.mkdir(exist_ok=True)
    contact = ["--scheduler-file", folder / "scheduler.json"]
    sizes = ["--nworkers", workers, "--nthreads", threads, "--local-directory", folder]
    with (
        _dask(folder, "scheduler", "--port", 0, *contact),
        _dask(folder, "worker", *sizes, *contact),
        Client(scheduler_file=str(contact[1]), set_as_default=False) as client,
    ):
        client.wait_for_workers(workers, timeout=PATIENCE_S)
        yield client


def cluster_in_process(workers, threads=1):
    """A client whose scheduler and workers are threads here, and end with it."""
    return Client(
        n_workers=workers,
        threads_per_worker=threads,
        processes=False,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        worker_dashboard_address="127.0.0.1:0",
        set_as_default=False,
    )
