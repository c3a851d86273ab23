"""Take each wait on an event or a stream out of the package in turn, and see a test go red.

The exit status is 1 if a mutant survives.
"""

import argparse
import ast
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT, STAND_IN

WAITS = {
    "_reach",
    "deviceSynchronize",
    "eventSynchronize",
    "precede",
    "streamSynchronize",
    "streamWaitEvent",
    "synchronize",
    "wait",
    "wait_event",
    "wait_for_transfers",
}
THREAD_SIGNALS = {"_barrier", "_closing"}
TESTS = ["tests/*/test_waits.py", "tests/cli/test_bench.py", "tests/memory", "tests/arrow"]
TESTS += [f"tests/runtime/test_{name}.py" for name in ("asyncio", "d*_results")]
TESTS_FAILED = 1
TEST_LIMIT_S = 60


@dataclass(frozen=True)
class Mutant:
    path: Path
    line: int
    wait: str
    source: str

    def __str__(self):
        return f"{self.path}:{self.line}  {self.wait}"


def waits_in(tree):
    """Every use of a method that waits, called or passed on, but for threads waking each other."""
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in WAITS
        and ast.unparse(node.value).rpartition(".")[2] not in THREAD_SIGNALS
    ]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def without(source, wait):
    """`source` with a function that does nothing in place of the method. Its object still runs."""
    lines = source.encode().splitlines(keepends=True)  # columns count bytes
    before = b"".join(lines[: wait.lineno - 1]) + lines[wait.lineno - 1][: wait.col_offset]
    after = lines[wait.end_lineno - 1][wait.end_col_offset :] + b"".join(lines[wait.end_lineno :])
    stub = f"({ast.unparse(wait.value)}, lambda *args, **kwargs: None)[1]"
    return before.decode() + stub + after.decode()


def mutants_of(root):
    for path in sorted(root.glob("vppacc/**/*.py")):
        source = path.read_text()
        for wait in waits_in(ast.parse(source)):
            yield Mutant(
                path.relative_to(root), wait.lineno, ast.unparse(wait), without(source, wait)
            )


def run_tests(root):
    tests = [str(path) for pattern in TESTS for path in sorted(root.glob(pattern))]
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", f"--timeout={TEST_LIMIT_S}"]
    env = os.environ | {"PYTHONPATH": str(root)}
    return subprocess.run([*command, *tests], cwd=root, env=env, capture_output=True, text=True)


def killer_of(mutant, root):
    """The test that fails, or `None`."""
    path = root / mutant.path
    original = path.read_text()
    path.write_text(mutant.source)
    try:
        done = run_tests(root)
    finally:
        path.write_text(original)
    if done.returncode < 0:
        return f"a crash, of {signal.Signals(-done.returncode).name}"
    if done.returncode not in (0, TESTS_FAILED):
        sys.exit(f"pytest broke down on {mutant}:\n{done.stdout}{done.stderr}")
    failures = (line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR")))
    return next((line.split("::")[-1].partition(" - ")[0] for line in failures), None)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutants", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="part of a path, such as lane.py")
    only = parser.parse_args().only
    if not STAND_IN:
        sys.exit(
            "A missing wait shows for certain only on the stand-in. Install CuPy, hide the GPU."
        )

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name in ("vppacc", "tests", "examples"):
            shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", root)
        mutants = [mutant for mutant in mutants_of(root) if only in str(mutant)]
        if not mutants:
            parser.error(f"no wait matches {only!r}")
        if (unchanged := run_tests(root)).returncode:
            sys.exit(f"The tests fail with every wait in place:\n{unchanged.stdout}")
        survivors = 0
        for mutant in mutants:
            killer = killer_of(mutant, root)
            survivors += killer is None
            print(
                f"killed    {mutant}  by {killer}" if killer else f"SURVIVED  {mutant}", flush=True
            )
    print(f"{len(mutants) - survivors} of {len(mutants)} waits are needed by a test.")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main())
