"""Run everything that needs a real GPU, in under eight minutes, and write one report.

It uses this checkout and the Python environment that is already there, and no network.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support import REAL_GPU, ROOT, STAND_IN, child_env

LIMITS_S = {
    "versions": 15,
    "findings": 80,
    "tests": 130,
    "inputs": 15,
    "examples": 65,
    "benchmarks": 140,  # They run last, and also get the time that the other steps have left.
}
GRACE_S = 4  # for an interrupted command to print what it has
TOTAL_S = sum(limit + GRACE_S for limit in LIMITS_S.values())
REHEARSAL = "REHEARSAL on the stand-in: there is no GPU here, and nothing below is a GPU's result."
SANITIZER = [
    "compute-sanitizer",
    "--error-exitcode=1",
    "--target-processes=all",
    "--report-api-errors=no",  # a refused call is an exception, which a program may expect
    "--require-cuda-init=no",
]
VERSIONS = """
import importlib.metadata, platform, re
import cupy, vppacc as vpp
for device in vpp.devices():
    print(device, device.model, f"{device.total_memory >> 20:,} MiB", sep=", ")
runtime = cupy.cuda.runtime
print("CUDA driver", runtime.driverGetVersion(), "and runtime", runtime.runtimeGetVersion())
print("Python", platform.python_version(), "on", platform.platform())
for package in importlib.metadata.distributions():
    if re.match("cupy|cuda|h5py|hdf5|numpy|pyarrow|torch|zarr", package.name or ""):
        print(package.name, package.version)
"""
PYTORCH = """
import torch
assert torch.cuda.is_available(), "Install a CUDA build of PyTorch, or its tests are skipped."
"""
ARRAY_LIBRARIES = "import h5py, hdf5plugin, zarr"
ARRAY_INPUTS = """
import numpy as np
frames = np.resize(np.fromfile("INPUT", np.uint32), (3, 67, 130))
np.save("INPUT.npy", frames)
import h5py, hdf5plugin
with h5py.File("INPUT.h5", "w") as file:
    options = {"chunks": (2, 50, 130), **hdf5plugin.Bitshuffle()}
    file.create_dataset("entry/data/data", data=frames, **options)
"""


@dataclass
class Command:
    title: str
    argv: list
    env: dict
    folder: Path = ROOT


class Report:
    """Written as the steps end, so that an interrupted check leaves what it found."""

    def __init__(self, file):
        self._file = file
        self._verdicts = []
        self.passed = True

    def say(self, text):
        for file in (self._file, sys.stdout):
            print(text, file=file, flush=True)

    def run(self, limit_s, *commands):
        """Run the commands at once, each until the limit."""
        start = time.monotonic()
        with contextlib.ExitStack() as stack:
            outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in commands]
            children = [
                stack.enter_context(started(*pair)) for pair in zip(commands, outputs, strict=True)
            ]
            for child in children:
                wait_until(start + limit_s, child)
            late = [child for child in children if child.poll() is None]
            for child in late:
                os.killpg(child.pid, signal.SIGINT)
            for child in late:
                wait_until(start + limit_s + GRACE_S, child)
            for command, child, output in zip(commands, children, outputs, strict=True):
                status = f"exit status {child.returncode}" if child.returncode else None
                output.seek(0)
                fault = f"stopped after {limit_s} s" if child in late else status
                self.add(command.title, fault, output.read().decode(errors="replace"))

    def add(self, title, fault, output=""):
        self.passed &= fault is None
        self._verdicts.append(f"{title}: {f'FAILED, {fault}' if fault else 'passed'}")
        self.say(f"\n== {self._verdicts[-1]}")
        print(output.rstrip(), file=self._file, flush=True)

    def summarise(self, seconds):
        self.say("\n".join([f"\n== Summary, after {seconds:.0f} s", *self._verdicts]))


@contextlib.contextmanager
def started(command, output):
    """In a process group of its own, so that none of its workers is left holding the card."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    options = {"cwd": command.folder, "env": command.env | {"PYTHONUNBUFFERED": "1"}}
    with subprocess.Popen(command.argv, process_group=0, **streams, **options) as child:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def wait_until(deadline, child):
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(max(0, deadline - time.monotonic()))


def python(title, *args, env, folder=ROOT):
    return Command(title, [sys.executable, *map(str, args)], env, folder)


def documented_arguments(example):
    """Those of the first command in its docstring. `make_inputs` has the files that they name."""
    usage = re.search(rf"^ +python examples/{example.name}(.*)", example.read_text(), re.MULTILINE)
    return [word.strip("[.]") for word in shlex.split(usage[1], comments=True)] if usage else []


def make_inputs(report, folder, nbytes):
    folder.mkdir()
    for name in ("INPUT", "FILE"):
        np.random.default_rng(0).integers(10, size=nbytes // 4, dtype=np.int32).tofile(
            folder / name
        )
    compress = ["-m", "vppacc", "compress", "INPUT"]
    options = {"env": child_env("cuda"), "folder": folder}
    report.run(
        LIMITS_S["inputs"],
        python("Compressing the examples' input", *compress, **options),
        python("Writing the examples' arrays", "-c", ARRAY_INPUTS, **options),
    )


def check_examples(report, examples, scratch):
    """With no cache, each buffer is an allocation of its own, whose bounds the sanitizer knows."""
    env = child_env("cuda", VPPACC_NO_CACHE="1")
    toolkit = Path(env.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(toolkit)])
    sanitizer = SANITIZER if REAL_GPU else []
    if sanitizer and not shutil.which(sanitizer[0], path=env["PATH"]):
        report.add(sanitizer[0], "it is not on the PATH, so the examples run without it")
        sanitizer = []
    make_inputs(report, scratch / "inputs", 3_000_004 if REAL_GPU else 20_004)
    commands = []
    for example in examples:
        arguments = [str(example.relative_to(ROOT)), *documented_arguments(example)]
        argv = [*sanitizer, sys.executable, str(example), *arguments[1:]]
        folder = shutil.copytree(scratch / "inputs", scratch / example.name)
        commands.append(Command(shlex.join([*sanitizer[:1], *arguments]), argv, env, folder))
    report.run(LIMITS_S["examples"], *commands)


def check(report, tests, examples):
    deadline = time.monotonic() + TOTAL_S - GRACE_S
    env = child_env(stand_in=False)  # pytest brings its own
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    workers = ["-n", "auto", "--maxprocesses=8"] if importlib.util.find_spec("xdist") else []
    steps = {
        "findings": python(
            "What only a card shows", *pytest, "-m", "real_gpu", "-svv", "-rs", env=env
        ),
        "tests": python("The test suite", *pytest, "-m", "not real_gpu", *workers, env=env),
    }
    versions = [python("The card and the versions", "-c", VERSIONS, env=child_env())]
    if REAL_GPU:
        versions.append(python("PyTorch, for the tests of tensors", "-c", PYTORCH, env=env))
        versions.append(python("The libraries of arrays", "-c", ARRAY_LIBRARIES, env=env))
    report.run(LIMITS_S["versions"], *versions)
    for name, command in steps.items():
        report.run(LIMITS_S[name], command)
    with tempfile.TemporaryDirectory() as scratch:
        check_examples(report, examples, Path(scratch))
    benchmarks = python("The GPU's benchmarks", "-m", "tests.benchmarks", "--gpu", env=env)
    report.run(int(deadline - time.monotonic()), benchmarks)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("report", type=Path, metavar="REPORT")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, on the stand-in")
    parser.add_argument("--tests", nargs="+", default=[], metavar="PATH", help="only these tests")
    parser.add_argument("--examples", default="*.py", metavar="GLOB", help="only these examples")
    args = parser.parse_args()
    if args.rehearse and not STAND_IN:
        parser.error("a rehearsal needs CuPy and no GPU")
    if not (REAL_GPU or args.rehearse):
        sys.exit(
            "There is no GPU here, or no CuPy. Add --rehearse to try the check on the stand-in."
        )

    start = time.monotonic()
    with args.report.open("w") as file:
        report = Report(file)
        heading = REHEARSAL if args.rehearse else "vppacc on a real GPU"
        report.say(f"{heading}\n{time.strftime('%Y-%m-%d %H:%M %Z')}")
        check(report, args.tests, sorted((ROOT / "examples").glob(args.examples)))
        report.summarise(time.monotonic() - start)
        report.say(heading)
    return not report.passed


if __name__ == "__main__":
    sys.exit(main())
