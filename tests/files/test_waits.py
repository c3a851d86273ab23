"""Transfers that go wrong unless the runtime waits: for a reader, an upload or a download."""

import os
import time

from tests.files.kit import LARGE, contents, make


def test_a_kernel_waits_for_its_file_and_a_write_for_its_download(acc, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: time.sleep(0.005) or preadv(*args))
    for seed in range(4):  # the emulator runs some copies early
        data = make("in", LARGE + 100, seed)
        acc.copy("in", "out")
        assert contents("out") == data
