"""Records as text in the Trace Event format."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from operator import itemgetter
from weakref import WeakKeyDictionary

from vppacc._trace.records import COPIED, EPOCH, MEMORY, STAGES, Record, Subject

_MOST_PLACES = 1024  # a server may submit from a new thread each time

# Formatted by hand, which is several times faster than `json`. No name in these is the user's.
_SPAN = '{%s,"ph":"X","ts":%.3f,"dur":%.3f,"args":{"iteration":%d,"bytes":%d}}'
_POINTS = {
    MEMORY: '{"name":"memory on %s","ph":"C","pid":%d,"tid":0,"ts":%.3f,"args":{"bytes":%d}}',
    COPIED: '{"name":"handed to %s","ph":"i","s":"p","pid":%d,"tid":0,"ts":%.3f,'
    '"args":{"bytes":%d}}',
}


class _Track:
    __slots__ = ("fields", "free_from")

    def __init__(self, fields: str) -> None:
        self.fields = fields
        self.free_from = 0


class _Process:
    """A viewer groups tracks by process, so each accelerator is shown as one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.tracks: dict[tuple[str, str], list[_Track]] = {}


class Encoder:
    """Turns records into events, one JSON object each, and names tracks as they appear."""

    def __init__(self) -> None:
        self._processes: WeakKeyDictionary[Subject, _Process] = WeakKeyDictionary()
        self._ids = itertools.count(1)
        self._events: list[str] = []

    def encode(self, records: Iterable[Record]) -> list[str]:
        events = self._events = []
        latest = None
        for start, end, subject, what, place, index, nbytes in sorted(records, key=itemgetter(0)):
            if subject is not latest:
                process = self._processes.get(subject) or self._add_process(subject)
                latest = subject
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            first = int((start - EPOCH) * 1e9)
            if what in _POINTS:
                events.append(_POINTS[what] % (place, process.pid, first / 1e3, nbytes))
                continue
            last = int((end - EPOCH) * 1e9) if end > start else first
            tracks = process.tracks.get((what, place))
            if not tracks or (track := tracks[0]).free_from > first:
                track = self._free_track(process, what, place, first)
            track.free_from = last
            events.append(_SPAN % (track.fields, first / 1e3, (last - first) / 1e3, index, nbytes))
        return events

    def _add_process(self, subject: Subject) -> _Process:
        process = self._processes[subject] = _Process(next(self._ids))
        self._events += _metadata("process", process.pid, 0, subject.title, process.pid)
        return process

    def _free_track(self, process: _Process, stage: str, place: str, first: int) -> _Track:
        """Spans on a track may not overlap, but copies that threads queue on one stream can."""
        if len(process.tracks) >= _MOST_PLACES and (stage, place) not in process.tracks:
            place = "other threads"
        tracks = process.tracks.setdefault((stage, place), [])
        for track in tracks:
            if track.free_from <= first:
                return track
        place = place.removeprefix("vppacc-")
        name = stage if place == stage else f"{stage}: {place}"
        if tracks:
            name += f" ({len(tracks) + 1})"
        tid = next(self._ids)
        self._events += _metadata("thread", process.pid, tid, name, STAGES.index(stage))
        tracks.append(_Track(f'"name":"{stage}","cat":"vppacc","pid":{process.pid},"tid":{tid}'))
        return tracks[-1]


def _metadata(kind: str, pid: int, tid: int, name: str, rank: int) -> Iterator[str]:
    for key, value in (("name", name), ("sort_index", rank)):
        event = {"name": f"{kind}_{key}", "ph": "M", "pid": pid, "tid": tid, "ts": 0}
        yield json.dumps(event | {"args": {key: value}})
