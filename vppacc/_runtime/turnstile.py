"""Where iterations wait for the sync callback or the receive body, in send order or not."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vppacc._runtime.iteration import Iteration
    from vppacc._runtime.run import Run


class Turnstile:
    """An iteration that waits here has no holder, so a run that stops can sweep it out."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._changed = threading.Condition(run.lock)
        self.takers = 0
        # Ordered sets, under the run's lock:
        self.expected: dict[Iteration, None] = {}
        self.arrived: dict[Iteration, None] = {}

    def arrive(self, iteration: Iteration) -> None:
        with self._run.lock:
            if iteration in self.expected:
                self.arrived[iteration] = None
                if self.takers:
                    self._changed.notify_all()
                return
        iteration.retire()

    def take(self, in_order: bool, timeout: float | None = None) -> Iteration | None:
        """Wait for the next iteration and hold it. `None` when no more will come."""
        run = self._run
        with run.lock:
            while True:
                for iteration in self.expected if in_order else self.arrived:
                    if iteration not in self.arrived:
                        break
                    del self.expected[iteration], self.arrived[iteration]
                    iteration.holds = 1
                    if self.takers:
                        self._changed.notify_all()  # another taker's turn may have come
                    return iteration
                if not self.expected and not run.may_send_more():
                    return None
                self.takers += 1
                try:
                    if not self._changed.wait(timeout):
                        raise TimeoutError
                finally:
                    self.takers -= 1

    def sweep(self) -> list[Iteration]:
        """Under the run's lock: forget doomed iterations, and return those that waited here."""
        waiting = [iteration for iteration in self.arrived if iteration.doomed]
        for iteration in [iteration for iteration in self.expected if iteration.doomed]:
            del self.expected[iteration]
            self.arrived.pop(iteration, None)
        self._changed.notify_all()
        return waiting
