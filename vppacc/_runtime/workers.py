"""Threads for reads and writes, started as they are needed.

Not `ThreadPoolExecutor`: it costs a future per task, and a blocked pipe would stop the exit.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from queue import SimpleQueue

from vppacc._runtime.scope import here


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"vppacc-{name}", daemon=True)
    thread.start()
    return thread


class Workers:
    """Runs tasks, which must handle their own errors."""

    def __init__(self, name: str, most: int, core: object) -> None:
        self.threads: list[threading.Thread] = []
        self._name = name
        self._most = most
        self._core = core
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._unfinished = 0
        self._lines: dict[Hashable, deque[Callable[[], bool]]] = {}

    def put(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._most > len(self.threads) <= self._unfinished:
                self.threads.append(start_thread(f"{self._name}-{len(self.threads)}", self._work))
            self._unfinished += 1
        self._tasks.put(task)

    def put_in_line(self, key: Hashable, task: Callable[[], bool]) -> None:
        """Run after every earlier task with this key.

        A task that was given up as blocked returns false: `resume` has moved its line on.
        """
        with self._lock:
            if (line := self._lines.get(key)) is not None:
                line.append(task)
                return
            self._lines[key] = deque([task])
        try:
            self.put(partial(self._serve_line, key))
        except BaseException:  # no thread could be started
            del self._lines[key]
            raise

    def resume(self, key: Hashable) -> None:
        """Carry on with a line whose thread is blocked."""
        with self._lock:
            self._most += 1
        self.put(partial(self._serve_line, key))

    def stop(self) -> None:
        for _ in self.threads:
            self._tasks.put(None)

    def _serve_line(self, key: Hashable) -> None:
        line = self._lines[key]
        while True:
            with self._lock:
                if not line:
                    del self._lines[key]
                    return
            if not line.popleft()():
                return

    def _work(self) -> None:
        here.works_for = self._core
        while task := self._tasks.get():
            task()
            del task  # it may hold memory, and the next one may be long in coming
            with self._lock:
                self._unfinished -= 1
