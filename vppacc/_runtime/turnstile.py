"""Where iterations wait for the sync callback or the receive body, in send order or not."""

from __future__ import annotations

from queue import SimpleQueue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vppacc._runtime.iteration import Iteration
    from vppacc._runtime.run import Run
    from vppacc._runtime.scope import Post


class Bell:
    """A condition variable at a fraction of the cost.

    Under the lock, a thread that must wait adds itself to `waiting`; then it lets go and calls
    `wait`. A ring in between is not lost. It may wake for nothing.
    """

    def __init__(self) -> None:
        self.waiting = 0
        self._rings: SimpleQueue[None] = SimpleQueue()
        self.wait = self._rings.get

    def ring(self) -> None:
        """Under the lock."""
        while self.waiting:
            self.waiting -= 1
            self._rings.put(None)


class Turnstile:
    """An iteration that waits here has no holder, so a run that stops can sweep it out."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = run.lock
        self._bell = Bell()
        # Ordered sets, under the lock:
        self.expected: dict[Iteration, None] = {}
        self.arrived: dict[Iteration, None] = {}

    def arrive(self, iteration: Iteration) -> None:
        with self._lock:
            if iteration in self.expected:
                self.arrived[iteration] = None
                if self._bell.waiting:
                    self._bell.ring()
                return
        iteration.retire()

    def take(self, post: Post, in_order: bool, timeout: float | None = None) -> Iteration | None:
        """Wait for the next iteration and hold it, or raise `queue.Empty`. `None` at the end."""
        expected, arrived, bell = self.expected, self.arrived, self._bell
        while True:
            with self._lock:
                for iteration in expected if in_order else arrived:
                    if iteration not in arrived:
                        break
                    del expected[iteration], arrived[iteration]
                    iteration.holds = [True]
                    iteration.taker = post
                    if bell.waiting:
                        bell.ring()  # another taker's turn may have come
                    return iteration
                if not expected and not self._run.may_send_more():
                    return None
                bell.waiting += 1
            bell.wait(True, timeout)

    def sweep(self) -> list[Iteration]:
        """Under the lock: forget doomed iterations, and return those that waited here."""
        waiting = [iteration for iteration in self.arrived if iteration.doomed]
        for iteration in [iteration for iteration in self.expected if iteration.doomed]:
            del self.expected[iteration]
            self.arrived.pop(iteration, None)
        self._bell.ring()
        return waiting
