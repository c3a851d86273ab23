"""Running a module of kernel checks under the compiler's sanitizers."""

import os
import subprocess

import pytest

from tests.support import run_python


def run_sanitized(module, sanitizers):
    found = subprocess.run(["c++", "-print-file-name=libasan.so"], capture_output=True, text=True)
    library = found.stdout.strip()
    if not os.path.isabs(library):
        pytest.skip("needs the compiler's libasan")
    env = {
        "VPPACC_SANITIZE": sanitizers,
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "VPPACC_THREAD_ORDER": "descending",  # with the other tests, shows a missing barrier
    }
    return run_python("-m", module, stand_in=False, env=env)
