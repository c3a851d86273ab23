"""`vppacc compress` and `vppacc decompress`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

from vppacc._cli import messages, options, signals
from vppacc.filters import lz4
from vppacc.filters._output import File, size_of

_SUFFIX = ".lz4"
_Accelerator: TypeAlias = lz4.Compressor | lz4.Decompressor
_ACCELERATORS: dict[str, type[_Accelerator]] = {
    "compress": lz4.Compressor,
    "decompress": lz4.Decompressor,
}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    default = f"FILE{_SUFFIX}" if command == "compress" else f"FILE without {_SUFFIX}"
    parser.add_argument("files", nargs="*", metavar="FILE", help="- or none for standard input")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-o", "--output", metavar="OUT", help=f"for one file (default: {default}; - as -c)"
    )
    where.add_argument(
        "-c",
        "--stdout",
        dest="output",
        action="store_const",
        const="-",
        help="write to standard output",
    )
    options.add_job_options(parser)
    parser.add_argument(
        "--skip-existing", action="store_true", help="leave out the files whose output exists"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="work on a Dask cluster that shares these files"
    )


def run(args: argparse.Namespace) -> int:
    named = _pairs(args)
    pairs = _unfinished(named, args.quiet) if args.skip_existing else named
    if args.scheduler is not None:
        from vppacc._cli import cluster  # Dask is optional, and slow to import

        summarise = partial(_summary, args.command)
        return cluster.run(_ACCELERATORS[args.command], pairs, args, summarise)
    device = options.choose_device(args.device, [source for source, _ in pairs])
    with (
        signals.cleaning_up() as cancels,
        options.tracing(args, itertools.chain(*named)),
        _ACCELERATORS[args.command](device) as acc,
    ):
        cancels.append(acc.cancel)
        start = time.perf_counter()
        done = list(_convert(acc, pairs, args))
        seconds = time.perf_counter() - start
        if args.stats:
            messages.say(str(acc.stats()))
        if done and not args.quiet:
            where = ", ".join(map(str, acc.devices))
            messages.say(f"{_summary(args.command, done, seconds)} on {where}")
    return 0 if len(done) == len(pairs) else 1


def _pairs(args: argparse.Namespace) -> list[tuple[File, File]]:
    if not args.files and os.isatty(0):
        raise ValueError("no input. Name a file, or pipe data in")
    names = args.files or ["-"]
    if len(names) > 1 and args.output not in (None, "-"):
        raise ValueError("-o names the output of one file. Leave it out, or use -c")
    # What is decompressed may well be text, so a terminal can have it.
    to_terminal = args.force or args.command == "decompress"
    outputs = [
        _default_output(args.command, name) if args.output is None else args.output
        for name in names
    ]
    return [
        (options.input_file(name), options.output_file(output, to_terminal))
        for name, output in zip(names, outputs, strict=True)
    ]


def _unfinished(pairs: list[tuple[File, File]], quiet: bool) -> list[tuple[File, File]]:
    """An output appears only when it is complete."""
    left = [pair for pair in pairs if not (isinstance(pair[1], str) and os.path.isfile(pair[1]))]
    if len(left) < len(pairs) and not quiet:
        messages.say(f"{len(pairs) - len(left):,} skipped")
    return left


def _default_output(command: str, name: str) -> str:
    if name == "-":
        return name
    if command == "compress":
        return name + _SUFFIX
    if not name.endswith(_SUFFIX) or os.path.basename(name) == _SUFFIX:
        raise ValueError(f"{name}: not named NAME{_SUFFIX}. Choose its output with -o or -c")
    return os.path.join(os.curdir, "-") if name == "-" + _SUFFIX else name.removesuffix(_SUFFIX)


def _convert(
    acc: _Accelerator, pairs: list[tuple[File, File]], args: argparse.Namespace
) -> Iterator[lz4.Outcome]:
    """Yield what went well, and report the rest as it happens."""
    with contextlib.ExitStack() as stack:
        bar = None
        if not args.quiet and os.isatty(2):
            bar = stack.enter_context(_progress_bar([source for source, _ in pairs]))
        outcomes = acc.convert_many(
            pairs,
            mode=args.mode,
            overwrite=args.force,
            progress=None if bar is None else bar.update,
        )
        for outcome in stack.enter_context(contextlib.closing(outcomes)):
            if outcome.error is None:
                yield outcome
                continue
            if isinstance(outcome.error, BrokenPipeError):
                raise outcome.error
            if bar is not None:
                bar.clear()
            messages.report(outcome.error)


def _progress_bar(sources: list[File]) -> Any:
    from tqdm import tqdm

    total = sum(map(size_of, sources))
    return tqdm(total=total or None, unit="B", unit_scale=True, leave=False)


def _summary(command: str, done: list[lz4.Outcome], seconds: float) -> str:
    read = sum(outcome.bytes_read for outcome in done)
    written = sum(outcome.bytes_written for outcome in done)
    plain, packed = (read, written) if command == "compress" else (written, read)
    files = f"{len(done):,} files, " if len(done) > 1 else ""
    return (
        f"{files}{read:,} -> {written:,} bytes, ratio {plain / packed:.2f}, "
        f"{plain / seconds / 1e6:,.0f} MB/s"
    )
