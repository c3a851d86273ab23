"""For tests of traces: a run through every stage, and a reader that checks the format."""

import itertools
import json
from collections import defaultdict
from pathlib import Path

import vppacc as vpp

STAGES = ("send", "read", "upload", "kernel", "sync", "download", "write", "receive")
PIECE = 128 << 10


class Copier(vpp.VPP_ACC):
    def kernel(self, src, dst):
        dst[...] = src


def copy_file(acc, folder, iterations=6, receive=lambda: None):
    """A run in which every stage has work."""
    source, target = Path(folder, "in.bin"), Path(folder, "out.bin")
    source.write_bytes(bytes(PIECE * iterations))
    inputs = acc.create_bufpool(vpp.input, vpp.h2c)
    outputs = acc.create_bufpool(vpp.output, vpp.h2c)

    def send(index):
        src = acc.file_buf(inputs, source, PIECE, index * PIECE)
        dst = acc.file_buf(outputs, None, PIECE)
        acc.set_handle(index)
        acc.custom_sync_outputs(lambda: acc.sync_output_to_file(dst, target, append=True))
        acc.compute(src, dst)

    acc.send_each(range(iterations), send)
    acc.receive_all(receive)
    acc.join()
    return acc.stats()


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Timeline:
    """A trace, checked against the Trace Event format as it is read."""

    def __init__(self, path):
        self.events = json.loads(Path(path).read_bytes(), parse_constant=_refuse)["traceEvents"]
        self.processes, self.threads = {}, {}
        self.tracks = defaultdict(list)
        for event in self.events:
            assert {"name", "ph", "ts", "pid", "tid", "args"} <= event.keys()
            assert type(event["pid"]) is type(event["tid"]) is int and event["ts"] >= 0
            assert event["ph"] in ("M", "X", "C", "i")
            if event["name"] == "process_name":
                self.processes[event["pid"]] = event["args"]["name"]
            elif event["name"] == "thread_name":
                self.threads[event["pid"], event["tid"]] = event["args"]["name"]
            elif event["ph"] == "X":
                assert event["name"] in STAGES and event["dur"] >= 0
                self.tracks[event["pid"], event["tid"]].append(event)
        for track, spans in self.tracks.items():
            assert track in self.threads and track[0] in self.processes
            for first, second in itertools.pairwise(spans):
                assert round(first["ts"] + first["dur"], 3) <= second["ts"]

    def spans(self, stage):
        return [e for e in self.events if e["ph"] == "X" and e["name"] == stage]

    def iterations(self, stage):
        return sorted(span["args"]["iteration"] for span in self.spans(stage))

    def memory(self, device):
        return [e["args"]["bytes"] for e in self.events if e["name"] == f"memory on {device}"]
