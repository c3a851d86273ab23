"""Choosing a sub-command, and turning whatever becomes of it into an exit status.

A sub-command's module has `add_arguments(parser, command)` and `run(args)`, which returns the
exit status. Only the chosen one is imported.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence

import vppacc as vpp
from vppacc._cli import messages
from vppacc._cli.options import Parser

# Each command's module, and its line in the help.
_COMMANDS = {
    "compress": ("lz4", "compress files into standard LZ4 frames"),
    "decompress": ("lz4", "decompress any LZ4 files"),
    "filter": ("filter", "drop one value from files of numbers"),
    "devices": ("devices", "list the devices, and say why a GPU is not usable"),
    "bench": ("bench", "measure the link, and a pipeline's share of it at each batch size"),
}


def run(argv: Sequence[str]) -> int:
    atexit.register(gc.freeze)  # spares the exit 10 ms of looking for garbage
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: messages.complain(str(message))
            status = _run(argv)
            if sys.stdout:
                sys.stdout.flush()
            return status
    except BrokenPipeError:
        _discard_unwritten_output()
        return 128 + signal.SIGPIPE
    except (OSError, ValueError, MemoryError, Warning, vpp.Error) as error:
        _discard_unwritten_output()
        messages.report(error)
        return 1
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        messages.complain("A thread cannot be started. Raise the limit on memory or processes")
        return 1


def _run(argv: Sequence[str]) -> int:
    command = argv[0] if argv and argv[0] in _COMMANDS else _choose_command(argv)
    module_name, summary = _COMMANDS[command]
    with _starting_quickly():
        module = importlib.import_module(f"{__package__}.{module_name}")
    parser = Parser(prog=f"vppacc {command}", description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(command=command)
    module.add_arguments(parser, command)
    # Files may come between options, but that way of parsing loses the meaning of "--".
    parse = parser.parse_args if "--" in argv else parser.parse_intermixed_args
    status: int = module.run(parse([*parser.spell_out(argv[1:])]))
    return status


def _choose_command(argv: Sequence[str]) -> str:
    """The slow way, which gives the help, the version or a complaint."""
    from importlib.metadata import version  # takes longer than a small job

    parser = Parser(prog="vppacc", description=str(vpp.__doc__).partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"vppacc {version('vppacc')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(argv[:1]).command)


@contextlib.contextmanager
def _starting_quickly() -> Iterator[None]:
    """Around the imports of a process that is the command's own."""
    if "numpy" in sys.modules:
        yield
        return
    # No command does linear algebra, yet OpenBLAS would start a spinning thread on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _discard_unwritten_output() -> None:
    """Or Python would try again at exit, and print its own complaint."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
