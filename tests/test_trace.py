"""What `vpp.trace` records."""

import errno
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vppacc as vpp
from tests.runtime.kit import PATIENCE_S, Caller, identity, nothing, run
from tests.trace_kit import STAGES, Copier, Timeline, copy_file
from vppacc._trace import events, writer
from vppacc._trace.records import EPOCH, Subject, listeners


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "trace.json"
    assert not listeners


def assert_agrees(timeline, stats):
    for stage in STAGES:
        spans = timeline.spans(stage)
        handed = [e for e in timeline.events if e["ph"] == "i" and stage == "download"]
        seconds = sum(span["dur"] for span in spans) / 1e6
        assert seconds == pytest.approx(stats.stages[stage].seconds, abs=2e-9 * len(spans))
        assert sum(event["args"]["bytes"] for event in spans + handed) == stats.stages[stage].bytes
    assert len(timeline.spans("kernel")) == stats.jobs


def test_each_stage_of_each_iteration_is_a_span_that_agrees_with_stats(device, path):
    with vpp.trace(path), Copier(device, ncu=2) as acc:
        stats = copy_file(acc, path.parent, iterations=6)
    timeline = Timeline(path)
    for stage in STAGES:
        copies_nothing = device == "cpu" and stage in ("upload", "download")
        assert timeline.iterations(stage) == ([] if copies_nothing else list(range(6)))
    assert_agrees(timeline, stats)
    memory = timeline.memory(acc.device)
    assert (max(memory), memory[-1]) == (stats.peak_bytes, 0)
    assert list(timeline.processes.values()) == [f"Copier on {acc.device} ({acc.device.model})"]


def test_an_iterations_spans_follow_one_another(device, path):
    with vpp.trace(path), Copier(device, depth=1) as acc:
        copy_file(acc, path.parent, iterations=1)
    timeline = Timeline(path)
    stages = ("upload", "kernel", "download") if device != "cpu" else ("read", "kernel", "write")
    first, second, third = (timeline.spans(stage)[0] for stage in stages)
    assert first["ts"] <= second["ts"] <= third["ts"]


def test_submitted_calls_and_their_results_agree_with_stats(device, path):
    with vpp.trace(path), Caller(device) as acc, ThreadPoolExecutor(4) as threads:
        calls = threads.map(lambda _: acc.submit(identity, np.zeros(100)).result(), range(40))
        assert len(list(calls)) == 40
    timeline = Timeline(path)
    assert timeline.iterations("send") == list(range(40))
    assert_agrees(timeline, acc.stats())
    assert timeline.memory(acc.device)[-1] == 0


def test_accelerators_devices_and_units_have_tracks_of_their_own(path):
    with vpp.trace(path), Copier("emu:0,emu:1", ncu=1) as first, Caller("cpu", ncu=1) as second:
        copy_file(first, path.parent)
        second.submit(nothing).result()
    timeline = Timeline(path)
    assert len(timeline.processes) == 2
    expected = {"send", "receive", "read: reader-0", "send: MainThread", "kernel: cpu unit 0"}
    for device in ("emu:0", "emu:1"):
        expected |= {f"upload: {device}", f"kernel: {device} unit 0", f"download: {device}"}
        assert max(timeline.memory(device)) > 0
    assert expected <= set(timeline.threads.values())


@given(st.lists(st.tuples(st.floats(0, 1e-5), st.floats(0, 1e-5)), max_size=12))
def test_spans_that_overlap_on_a_stream_are_kept_whole_on_separate_tracks(path, spans):
    stream = object()
    subject = Subject("subject", {id(stream): "stream"})
    with vpp.trace(path):
        for index, (start, length) in enumerate(spans):
            subject.note_span("upload", EPOCH + start, EPOCH + start + length, index, 1, stream)
    found = {span["args"]["iteration"]: span["dur"] for span in Timeline(path).spans("upload")}
    assert found == pytest.approx({i: span[1] * 1e6 for i, span in enumerate(spans)}, abs=0.002)


def test_only_the_block_is_traced_and_blocks_may_nest(path):
    inner = path.with_name("inner.json")
    with Caller() as acc:
        acc.submit(nothing).result()
        with vpp.trace(path):
            acc.submit(nothing).result()
            with vpp.trace(inner):
                acc.submit(nothing).result()
        acc.submit(nothing).result()
    assert Timeline(path).iterations("kernel") == [1, 2]
    assert Timeline(inner).iterations("kernel") == [2]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_it_is_written_after_a_failure(path, error):
    def receive():
        if acc.get_handle() == 3:
            raise error

    with pytest.raises(error), vpp.trace(path), Copier() as acc:
        copy_file(acc, path.parent, receive=receive)
    assert Timeline(path).iterations("receive") == [0, 1, 2]


def test_names_stay_text(path):
    name = 'a"},\\\n$\\x$ é\udcff'
    with vpp.trace(path), type(name[:-1], (Caller,), {})() as acc:
        thread = threading.Thread(target=lambda: acc.submit(nothing).result(), name=name)
        thread.start()
        thread.join()
    timeline = Timeline(path)
    assert timeline.processes[1].startswith(f"{name[:-1]} on ")
    assert f"send: {name}" in timeline.threads.values()


def test_an_empty_trace_replaces_a_longer_file(path):
    path.write_text("x" * 1000)
    with vpp.trace(path):
        pass
    assert Timeline(path).events == []


def test_events_reach_the_disk_while_it_is_open_and_hold_no_accelerator(path):
    with vpp.trace(path):
        subjects = set()
        listeners.append(note := lambda record: subjects.add(weakref.ref(record[2])))
        with Caller() as acc:
            run(acc, range(3), lambda _: acc.compute(nothing))
        listeners.remove(note)
        [subject], acc = subjects, None
        deadline = time.monotonic() + PATIENCE_S
        while subject() or path.read_text().count('"name":"receive"') < 3:
            assert time.monotonic() < deadline
            time.sleep(0.05)
            gc.collect()


def test_ever_new_threads_do_not_make_ever_new_tracks(path, monkeypatch):
    monkeypatch.setattr(events, "_MOST_PLACES", 4)
    with vpp.trace(path), Caller(ncu=1) as acc:
        for _ in range(20):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(lambda: acc.submit(nothing).result())
    timeline = Timeline(path)
    assert len(timeline.threads) == 5 and len(timeline.spans("send")) == 20


def test_a_backlog_is_bounded_and_what_is_dropped_is_reported(path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_PENDING", 10)
    monkeypatch.setattr(writer, "_PERIOD_S", PATIENCE_S)
    subject = Subject("subject", {})
    with pytest.warns(RuntimeWarning, match="lacks 15 events"), vpp.trace(path):
        for _ in range(25):
            subject.note_memory("cpu", 1)
    assert len(Timeline(path).memory("cpu")) == 10


def test_it_may_go_to_a_pipe(path):
    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as thread:
        text = thread.submit(pipe.read_bytes)
        with vpp.trace(pipe), Caller() as acc:
            acc.submit(nothing).result()
        path.write_bytes(text.result())
    assert Timeline(path).iterations("kernel") == [0]


def test_a_path_that_cannot_be_written_fails_before_the_block(path):
    with pytest.raises(FileNotFoundError), vpp.trace(path / "missing"):
        pytest.fail("the block ran")


def test_a_second_trace_to_the_same_path_is_refused_and_the_first_is_unharmed(path):
    with vpp.trace(path), Caller() as acc:
        acc.submit(nothing).result()
        with pytest.raises(vpp.UsageError, match="Another trace"), vpp.trace(path):
            pass
    assert Timeline(path).iterations("kernel") == [0]


def fill_the_disk(monkeypatch):
    def write_a_part(self, data):
        os.write(self._fd, data[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer.Writer, "_write", write_a_part)


def test_a_full_disk_spares_the_run_and_is_raised_after_it(path, monkeypatch):
    with pytest.raises(OSError) as caught, vpp.trace(path), Caller() as acc:
        fill_the_disk(monkeypatch)
        result = acc.submit(identity, 7).result()
    assert (result, caught.value.errno, caught.value.filename) == (7, errno.ENOSPC, str(path))
    assert Timeline(path).events == []


def test_a_full_disk_does_not_hide_the_blocks_own_error(path, monkeypatch):
    with pytest.raises(ZeroDivisionError) as caught, vpp.trace(path), Caller() as acc:
        fill_the_disk(monkeypatch)
        acc.submit(lambda: 1 / 0).result()
    assert "The trace is incomplete" in caught.value.__notes__[-1]
