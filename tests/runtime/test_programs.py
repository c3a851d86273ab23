"""Random programs give what a plain serial model gives."""

import itertools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import vppacc as vpp

SOURCE = np.random.default_rng(0).integers(256, size=1 << 18, dtype=np.uint8)
DELAYS = st.sampled_from([0, 0, 0, 0.0003, 0.002])
# In bytes, on both sides of the sizes at which the runtime changes its way.
LENGTHS = st.integers(0, 64) | st.sampled_from([0, 4096, 4112, 70_000])


@dataclass
class Channel:
    """An input pool, and the output pool that its jobs write."""

    dtype: np.dtype
    way_in: str
    way_out: str
    capacity: int


@dataclass
class Work:
    """One channel's part in one iteration. Sizes are in items."""

    segments: list  # each a gap, a count, and an offset in the source
    cuts: list  # between jobs
    keys: list  # one for each job
    syncs: list  # each a count, an offset, and whether it goes to the file

    @property
    def size(self):
        return sum(gap + count for gap, count, _ in self.segments)

    @property
    def jobs(self):
        bounds = itertools.pairwise([0, *self.cuts, self.size])
        return [(slice(*part), key) for part, key in zip(bounds, self.keys, strict=True)]

    def input(self, dtype):
        items = SOURCE.view(dtype)
        parts = [(np.zeros(gap, dtype), items[at : at + count]) for gap, count, at in self.segments]
        return np.concatenate([part for pair in parts for part in pair])


@dataclass
class Step:
    work: dict  # by channel number
    custom_sync: bool
    delays: dict  # by stage


@st.composite
def works(draw, dtype):
    counts = LENGTHS.map(lambda nbytes: nbytes // dtype.itemsize)
    segment = st.tuples(st.integers(0, 3), counts, st.integers(0, 999))
    segments = [
        (gap * bool(count), count, at)
        for gap, count, at in draw(st.lists(segment, min_size=1, max_size=3))
    ]
    work = Work(segments, [], [], [])
    places = st.integers(0, work.size)
    work.cuts = sorted(draw(st.lists(places, max_size=2)))
    work.keys = [draw(st.integers(1, 255)) for _ in range(len(work.cuts) + 1)]
    for one, other, to_file in draw(st.lists(st.tuples(places, places, st.booleans()), max_size=3)):
        work.syncs.append((abs(one - other), min(one, other), to_file))
    return work


@st.composite
def programs(draw):
    channel = st.builds(
        Channel,
        dtype=st.sampled_from(["u1", "i2", "f4", "i8", "c16"]).map(np.dtype),
        way_in=st.sampled_from(["alloc", "user", "strided", "file", "resident"]),
        way_out=st.sampled_from(["alloc", "user", "strided", "file", "in place"]),
        capacity=st.sampled_from([0, 10]),
    )
    channels = draw(st.lists(channel, min_size=1, max_size=3))
    step = st.builds(
        Step,
        work=st.fixed_dictionaries({}, optional={n: works(c.dtype) for n, c in enumerate(channels)})
        | st.fixed_dictionaries({n: works(c.dtype) for n, c in enumerate(channels)}),
        custom_sync=st.booleans(),
        delays=st.fixed_dictionaries(dict.fromkeys(["send", "kernel", "sync", "receive"], DELAYS)),
    )
    return channels, draw(st.lists(step, min_size=1, max_size=6))


def add_to_bytes(source, target, key):
    if source.size:
        np.add(source.view(np.uint8), np.uint8(key), out=target.view(np.uint8))


def visible(step, work, output):
    """The bytes that the receive body may rely on."""
    if not step.custom_sync:
        return output.tobytes()
    return [output[at : at + count].tobytes() for count, at, to_file in work.syncs if not to_file]


def model(channels, steps):
    received, files = {}, {}
    for index, step in enumerate(steps):
        for number, work in step.work.items():
            output = work.input(channels[number].dtype)
            for part, key in work.jobs:
                add_to_bytes(output[part], output[part], key)
            received[index, number] = visible(step, work, output)
            if channels[number].way_out == "file":
                files[f"tied-{index}-{number}"] = b"" if step.custom_sync else output.tobytes()
            for count, at, to_file in work.syncs:
                if step.custom_sync and to_file:
                    files["appended"] = (
                        files.get("appended", b"") + output[at : at + count].tobytes()
                    )
    return received, files


class Interpreter(vpp.VPP_ACC):
    def kernel(self, source, target, key, delay):
        time.sleep(delay)
        add_to_bytes(source, target, key)

    def perform(self, channels, steps, folder, asap):
        self.channels, self.folder, self.kept, self.order = channels, folder, {}, []
        self.pools = [self.pools_of(channel) for channel in channels]
        self.send_each(enumerate(steps), lambda item: self.send(*item))
        (self.receive_all_asap if asap else self.receive_all)(self.receive)
        self.join()

    def pools_of(self, channel):
        options = {"dtype": channel.dtype, "capacity": channel.capacity}
        way_back = vpp.bidirectional if channel.way_out == "in place" else vpp.output
        return [self.create_bufpool(way, vpp.h2c, **options) for way in (vpp.input, way_back)]

    def send(self, index, step):
        time.sleep(step.delays["send"])
        self.set_handle((index, step))
        outputs = {}
        if step.custom_sync:
            self.custom_sync_outputs(lambda: self.sync(step, outputs))
        for number, work in step.work.items():
            channel, (src, dst) = self.channels[number], self.pools[number]
            if channel.way_out == "in place":
                source = target = self.from_host(dst, channel.way_in, work.input(channel.dtype))
            else:
                source = self.input(src, channel, work)
                target = self.output(dst, channel, work, f"tied-{index}-{number}")
            outputs[number] = target
            for part, key in work.jobs:
                self.compute(source[part], target[part], key, delay=step.delays["kernel"])

    def from_host(self, pool, way, values):
        if way == "user":
            return self.user_buf(pool, values)
        if way == "strided":
            return self.user_buf(pool, np.repeat(values, 2)[::2])
        buffer = self.alloc_buf(pool, len(values))
        buffer[...] = values
        return buffer

    def input(self, pool, channel, work):
        if channel.way_in == "resident":
            return self.resident_buf(work.input(channel.dtype))
        if channel.way_in != "file":
            return self.from_host(pool, channel.way_in, work.input(channel.dtype))
        end = 0
        for gap, count, at in work.segments:
            buffer = self.file_buf(
                pool, self.folder / "source", count, at, end + gap if gap else None
            )
            end += gap + count
        return buffer

    def output(self, pool, channel, work, name):
        if channel.way_out != "file":
            return self.from_host(pool, channel.way_out, np.zeros(work.size, channel.dtype))
        for part, _ in reversed(work.jobs):
            count = part.stop - part.start
            buffer = self.file_buf(pool, self.folder / name, count, part.start, part.start)
        return buffer

    def sync(self, step, outputs):
        time.sleep(step.delays["sync"])
        for number, work in step.work.items():
            for count, at, to_file in work.syncs:
                if to_file:
                    path = self.folder / "appended"
                    self.sync_output_to_file(outputs[number], path, count, 0, at, append=True)
                else:
                    self.sync_output(outputs[number], count, at)

    def receive(self):
        index, step = self.get_handle()
        time.sleep(step.delays["receive"])
        self.order.append(index)
        for number in step.work:
            self.kept[index, number] = self.get_buf(self.pools[number][1])


@settings(max_examples=60)
@given(program=programs(), ncu=st.integers(1, 3), depth=st.integers(1, 4), asap=st.booleans())
def test_a_program_gives_what_the_serial_model_gives(device, program, ncu, depth, asap):
    channels, steps = program
    with tempfile.TemporaryDirectory() as name, Interpreter(device, ncu=ncu, depth=depth) as acc:
        folder = Path(name)
        SOURCE.tofile(folder / "source")
        acc.perform(channels, steps, folder, asap)
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "source"}
    received = {
        (index, number): visible(steps[index], steps[index].work[number], output)
        for (index, number), output in acc.kept.items()
    }
    assert (received, files) == model(channels, steps)
    with_jobs = [index for index, step in enumerate(steps) if step.work]
    assert (sorted(acc.order) if asap else acc.order) == with_jobs
