"""The `vppacc` command. This file imports little, so that signals are dealt with early."""

import sys
from collections.abc import Sequence

from vppacc._cli import signals


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    Without `argv` the command is the process's own, and a signal stays fatal until the exit.
    """
    with signals.dying_at_once(until_exit=argv is None):
        from vppacc._cli import dispatch

        return dispatch.run(sys.argv[1:] if argv is None else argv)
