"""What tests share besides fixtures: which GPU there is, and how to run a child process."""

import gc
import importlib.util
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

ROOT = Path(__file__).parent.parent
_SITE = str(ROOT / "tests/fakegpu/site")
_COUNT_GPUS = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value
"""


def _machine_has_gpu():
    """Ask the driver in a child, since a process that has initialised CUDA cannot fork."""
    probe = subprocess.run([sys.executable, "-I", "-S", "-c", _COUNT_GPUS], capture_output=True)
    return probe.returncode == 0


HAS_CUPY = importlib.util.find_spec("cupy") is not None
REAL_GPU = HAS_CUPY and _machine_has_gpu()
STAND_IN = HAS_CUPY and not REAL_GPU
_REPORT = Path(tempfile.gettempdir(), f"fakegpu-{uuid.uuid4()}.txt")  # made by the first problem


def child_env(device=None, *, stand_in=True, **variables):
    """The environment in which a child, and its own children, see the GPU that this process sees.

    `device` sets VPPACC_DEVICE. With `stand_in=False` the child sees the machine as it is.
    """
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = [str(ROOT), *(folder for folder in inherited if folder not in ("", _SITE))]
    if STAND_IN and stand_in:
        path.insert(0, _SITE)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "FAKEGPU_REPORT": str(_REPORT)}
    if device:
        env["VPPACC_DEVICE"] = device
    return env | variables


def run_python(*args, device=None, stand_in=True, env=None, check=True, **options):
    """Run `python *args` and capture its output as text; `options` go to `subprocess.run`."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=child_env(device, stand_in=stand_in, **(env or {})),
        **{"capture_output": True, "text": True, "timeout": 100} | options,
    )
    assert not (check and done.returncode), f"exit status {done.returncode}\n{done.stderr}"
    return done


def leave_free(device, gpu, nbytes):
    """Shrink the stand-in's card. What earlier tests have left goes first, or it would add room."""
    gc.collect()
    device.trim()
    device._backend.xp.get_default_memory_pool().free_all_blocks()
    gpu.limit_memory(nbytes)


def take_child_problems():
    """Return what the stand-in has found in descendants of this process, and forget it."""
    if not _REPORT.exists():
        return []
    problems = _REPORT.read_text().splitlines()
    _REPORT.unlink()
    return problems
