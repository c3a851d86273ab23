"""Clean-up at the end of an object's life that cannot swallow a Ctrl-C.

Python runs a signal's handler between two bytecodes of the main thread. If those belong to a
`__del__` method or a weak reference's callback, the `KeyboardInterrupt` is printed and ignored,
and the program carries on. A finaliser that is built only from C functions runs no bytecode, so
the interrupt is raised in the code that dropped the object instead.
"""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Callable, Iterator
from functools import partial

_protected: dict[int, object] = {}


class Finaliser:
    """Calls `steps` in order when its last reference is dropped, except in a forked child.

    Each step must be a C function, such as a `partial` of `list.append`, and must take no lock:
    a finaliser can run on any thread, in the middle of anything.

    When the garbage collector finds a cycle, it finalises all of its objects at once, including
    any that a step is meant to keep alive. `protect` is kept from the collector until the steps
    have run. It must not refer to this finaliser, or neither would ever be freed.
    """

    __slots__ = ("_run",)

    __del__ = property(operator.attrgetter("_run"))

    def __init__(self, *steps: Callable[[], object], protect: object = None) -> None:
        steps = (*steps, partial(_protected.pop, id(self), None))
        # These lazy iterators spell `[step() for step in steps if os.getpid() == pid]` in C.
        in_this_process = map(os.getpid().__eq__, iter(os.getpid, None))
        calls: Iterator[object] = map(operator.call, itertools.compress(steps, in_this_process))
        self._run: Callable[[], object] = partial(list, calls)
        _protected[id(self)] = protect
