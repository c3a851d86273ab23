"""Random programs of allocate, slice, copy, export, drop and trim, against a model."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import vppacc as vpp
from tests.memory.kit import address
from vppacc._memory.cache import size_class

sizes = st.sampled_from([0, 1, 200, 256, 257, 320, 4096, 5000])  # few, so that blocks are reused
picks = st.integers(0, 63)
with_buffers = precondition(lambda self: self.live)


@dataclasses.dataclass(eq=False)
class Block:
    start: int
    capacity: int
    pinned: bool


@dataclasses.dataclass(eq=False)
class Held:
    buffer: object
    expected: np.ndarray
    block: Block
    opened: bool = False


class Memory(RuleBasedStateMachine):
    def __init__(self, spec):
        super().__init__()
        self.device = vpp.Device(vpp.get_device(spec)._backend)
        self.stream = self.device.create_stream()
        self.random = np.random.default_rng(0)
        self.live = []
        self.handles = []
        self.requests = 0
        self.settled = True  # whether no queued copy can be holding dropped memory

    def pick(self, number):
        return self.live[number % len(self.live)]

    def drain(self):
        self.stream.synchronize()
        self.settled = True

    @initialize(size=sizes)
    def begin(self, size):
        self.allocate(size, pinned=False)

    @rule(size=sizes, pinned=st.booleans())
    def allocate(self, size, pinned):
        buffer = (self.device.allocate_pinned if pinned else self.device.allocate)(size)
        expected = self.random.integers(256, size=size, dtype=np.uint8)
        buffer.copy_from(expected)
        self.requests += 1
        self.live.append(Held(buffer, expected, Block(address(buffer), size_class(size), pinned)))

    @with_buffers
    @rule(number=picks, start=sizes, stop=sizes)
    def slice(self, number, start, stop):
        held = self.pick(number)
        part = np.s_[start // 2 : stop]
        self.live.append(Held(held.buffer[part], held.expected[part], held.block, held.opened))

    @with_buffers
    @rule(numbers=st.tuples(picks, picks), queued=st.booleans())
    def copy(self, numbers, queued):
        source, target = map(self.pick, numbers)
        size = min(len(source.buffer), len(target.buffer))
        if np.shares_memory(source.expected[:size], target.expected[:size]):
            return
        if not queued:
            self.drain()  # an opened buffer knows nothing of the copies queued on its original
        target.buffer[:size].copy_from(source.buffer[:size], stream=self.stream if queued else None)
        target.expected[:size] = source.expected[:size]
        self.settled = not queued

    @with_buffers
    @rule(number=picks)
    def export(self, number):
        held = self.pick(number)
        if not held.block.pinned:
            self.handles.append((held.buffer.export_ipc(), held.expected, held.block))

    @precondition(lambda self: self.handles)
    @rule(number=picks)
    def open(self, number):
        handle, expected, block = self.handles[number % len(self.handles)]
        if any(held.block is block and not held.opened for held in self.live):
            self.live.append(Held(self.device.open_ipc(handle), expected, block, opened=True))
        else:
            with pytest.raises(vpp.IpcError, match="stale"):
                self.device.open_ipc(handle)

    @with_buffers
    @rule(number=picks, how=st.sampled_from(["drop", "close", "expose"]))
    def drop(self, number, how):
        held = self.live.pop(number % len(self.live))
        if how == "close":
            held.buffer.close()
        elif how == "expose":
            assert held.buffer.array.size == held.expected.size

    @rule(limit=st.sampled_from([512, 8192, 1 << 20]))
    def cap(self, limit):
        self.device.set_cache_limit(limit)

    @rule()
    def trim(self):
        self.device.trim()
        assert not any(stats.cached_bytes for stats, _ in self.accounts())
        self.settled = True

    @rule()
    def read_everything(self):
        self.drain()
        for held in self.live:
            assert held.buffer.to_numpy().tobytes() == held.expected.tobytes()

    def accounts(self):
        """Each cache's figures, with the bytes that the model has in it."""
        unified = self.device.unified_memory
        blocks = {held.block for held in self.live}
        for pinned in [False] if unified else [False, True]:
            held = sum(block.capacity for block in blocks if unified or block.pinned == pinned)
            yield self.device.memory_stats(pinned=pinned), held

    @invariant()
    def live_blocks_are_apart(self):
        blocks = sorted({held.block for held in self.live}, key=lambda block: block.start)
        assert all(a.start + a.capacity <= b.start for a, b in itertools.pairwise(blocks))

    @invariant()
    def the_accounts_add_up(self):
        requests = 0
        for stats, held in self.accounts():
            assert stats.in_use_bytes == held if self.settled else stats.in_use_bytes >= held
            assert stats.peak_bytes >= stats.in_use_bytes
            assert 0 <= stats.cached_bytes <= stats.cache_limit
            requests += stats.system_allocations + stats.cache_hits
        assert requests == self.requests

    def teardown(self):
        self.read_everything()
        self.live.clear()
        self.trim()
        for stats, _ in self.accounts():
            assert (stats.in_use_bytes, stats.system_frees) == (0, stats.system_allocations)


def test_no_two_live_buffers_overlap_and_the_accounts_never_drift(device):
    limits = settings(max_examples=25, stateful_step_count=40)
    run_state_machine_as_test(lambda: Memory(device), settings=limits)
