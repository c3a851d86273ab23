"""An accelerator that copies bytes, with the short ways of driving it that the file tests use."""

import contextlib
import os
from pathlib import Path

import numpy as np

import vppacc as vpp

BLOCK = 4096
LARGE = 20 * BLOCK
"""Enough for a reader's thread, and for the direct routes."""


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).bytes(nbytes)


def make(name, nbytes, seed=0):
    """Write a file of noise, and return its bytes."""
    data = noise(nbytes, seed)
    Path(name).write_bytes(data)
    return data


def contents(name):
    return Path(name).read_bytes()


def open_files_under(folder):
    names = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(link))
    return [name for name in names if name.startswith(str(folder))]


class Copier(vpp.VPP_ACC):
    """`source` and `target` are pools in the mode under test."""

    def __init__(self, device="cpu", mode=vpp.p2p, require_route=None, **options):
        super().__init__(device, **options)
        self.mode = mode
        self.source = self.create_bufpool(vpp.input, mode, require_route=require_route)
        self.target = self.create_bufpool(vpp.output, mode, require_route=require_route)
        self.from_host = self.create_bufpool(vpp.input)
        self.to_host = self.create_bufpool(vpp.output)

    def kernel(self, source, target):
        target[: source.nbytes] = source.view(np.uint8)

    def run(self, items, send, receive=None):
        self.send_each(items, send)
        self.receive_all(receive)
        self.join(timeout=60)

    def once(self, send):
        self.run([None], lambda _: send())

    def load_each(self, items, tie):
        """The bytes that reach the device, for each buffer that `tie(item)` returns."""
        loaded = []

        def send(item):
            source = tie(item)
            self.compute(source, self.alloc_buf(self.to_host, source.nbytes))

        self.run(items, send, lambda: loaded.append(self.get_buf(self.to_host).tobytes()))
        return loaded

    def load(self, tie):
        return self.load_each([None], lambda _: tie())[0]

    def read(self, file, *args, **kwargs):
        return self.load(lambda: self.file_buf(self.source, file, *args, **kwargs))

    def upload(self, data):
        return self.user_buf(self.from_host, np.frombuffer(data, np.uint8))

    def send_write(self, file, data, offset=0):
        self.compute(self.upload(data), self.file_buf(self.target, file, len(data), offset))

    def write(self, file, data, offset=0):
        self.once(lambda: self.send_write(file, data, offset))

    def send_sync(self, data, sync):
        """Send `data` through the device, and call `sync` with its output buffer."""
        target = self.file_buf(self.target, None, len(data))
        self.custom_sync_outputs(lambda: sync(target))
        self.compute(self.upload(data), target)

    def send_append(self, file, data):
        self.send_sync(data, lambda target: self.sync_output_to_file(target, file, append=True))

    def append(self, file, chunks, receive=None):
        self.run(chunks, lambda data: self.send_append(file, data), receive)

    def send_copy(self, source_file, target_file):
        source = self.file_buf(self.source, source_file)
        self.compute(source, self.file_buf(self.target, target_file, len(source)))

    def copy(self, source_file, target_file):
        self.once(lambda: self.send_copy(source_file, target_file))
