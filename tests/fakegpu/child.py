"""The stand-in in a child process."""

import atexit
import os
import sys


class _CupyWatcher:
    def find_spec(self, name, path=None, target=None):
        if name == "cupy":
            sys.meta_path.remove(self)
            from . import install

            atexit.register(_report, install())


def _report(engine):
    engine.wait_all()
    if engine.problems:
        print(*engine.problems, sep="\n", file=sys.stderr, flush=True)
        os._exit(70)


def install_when_cupy_is_imported():
    sys.meta_path.insert(0, _CupyWatcher())
