"""Run benchmarks and print their figures. The status is 1 if one fails or misses its target."""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import vppacc as vpp
from tests.benchmarks.harness import Bench, Unavailable, all_benchmarks
from tests.support import REAL_GPU


def main():
    known = all_benchmarks()
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--gpu", action="store_true", help="only those that need a GPU")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")

    for device in [vpp.get_device("cpu"), *([vpp.get_device("cuda")] if REAL_GPU else [])]:
        print(f"{device}: {device.model}, {device.processors} processors")
    missed = False
    for name in args.names or known:
        if args.gpu and not known[name].needs_gpu:
            continue
        print(f"\n{name}", flush=True)
        try:
            if known[name].needs_gpu and not REAL_GPU:
                raise Unavailable("needs a real GPU")
            with tempfile.TemporaryDirectory() as folder:
                for figure in known[name](Bench(Path(folder))):
                    print(f"  {figure}", flush=True)
                    missed |= not figure.met
        except Unavailable as reason:
            print(f"  not measured: {reason}")
        except Exception:  # A card is hard to come by, so the other benchmarks still run.
            print(f"  FAILED\n{traceback.format_exc()}", flush=True)
            missed = True
    return missed


sys.exit(main())
