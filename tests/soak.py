"""`make soak`: random fault schedules and a very long run, with no hang, wrong byte or leak."""

import argparse
import faulthandler
import mmap
import random
import tempfile
import time
from pathlib import Path

import numpy as np

import vppacc as vpp
from tests import fakegpu, faults
from tests.support import HAS_CUPY, STAND_IN

HANG_S = 120
MOST_GROWTH_MIB = 16
SCHEDULES_PER_ACCELERATOR = 20


def random_schedule(chance):
    def point(sites):
        return chance.choice(sites), chance.randrange(10)

    every_site = faults.BODY_SITES + faults.SYSTEM_SITES
    return faults.Schedule(
        sizes=tuple(chance.choices(faults.SIZES, k=chance.randrange(10))),
        faults=frozenset(point(every_site) for _ in range(chance.randint(1, 3))),
        cancel_at=point(faults.BODY_SITES) if chance.random() < 0.2 else None,
        cancel_from_outside=chance.random() < 0.1,
        time_out_first=chance.random() < 0.3,
        in_order=chance.random() < 0.7,
        jobs=chance.randint(1, 2),
        custom_sync=chance.random() < 0.7,
        mode=chance.choice([vpp.h2c, vpp.p2p]),
    )


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def check_flat(samples):
    """The first quarter is for caches to fill."""
    settled = samples[len(samples) // 4 :]
    growth = max(settled) - settled[0]
    print(f"  memory grew by {growth:.1f} MiB after the first quarter", flush=True)
    assert growth < MOST_GROWTH_MIB


def soak_schedules(count, devices, chance, folder):
    samples = []
    for _ in range(count // SCHEDULES_PER_ACCELERATOR):
        shape = {"ncu": chance.randint(1, 3), "depth": chance.randint(1, 6)}
        limit = chance.choice([None, 150_000])
        with faults.Copier(chance.choice(devices), memory_limit=limit, **shape) as acc:
            for _ in range(SCHEDULES_PER_ACCELERATOR):
                faulthandler.dump_traceback_later(HANG_S, exit=True)
                schedule = random_schedule(chance)
                try:
                    faults.Trial(acc, schedule, folder).run_and_check()
                except BaseException as error:
                    error.add_note(f"{acc.devices}, {shape}, limit {limit}: {schedule}")
                    raise
        assert not faults.our_threads()
        samples.append(resident_mib())
    check_flat(samples)


class Echo(vpp.VPP_ACC):
    def kernel(self, src, dst):
        dst[...] = src


def soak_iterations(count, device):
    samples, expected = [], iter(range(count))
    with Echo(device) as acc:
        inputs, outputs = (
            acc.create_bufpool(way, dtype=np.int64) for way in (vpp.input, vpp.output)
        )

        def send(index):
            src = acc.alloc_buf(inputs, 1 + index % 97)
            src[...] = index
            acc.compute(src, acc.alloc_buf(outputs, len(src)))

        def receive():
            index = next(expected)
            assert acc.get_buf(outputs).tolist() == [index] * (1 + index % 97)
            if index % 1000 == 0:
                faulthandler.dump_traceback_later(HANG_S, exit=True)
                samples.append(resident_mib())

        acc.send_each(range(count), send)
        acc.receive_all(receive)
    assert next(expected, None) is None
    assert faults.bytes_in_use(acc.devices) == [0, 0]
    check_flat(samples)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--iterations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    stand_in = fakegpu.install() if STAND_IN else None
    devices = ["cpu", "emu", *(["cuda"] if HAS_CUPY else [])]
    start = time.perf_counter()

    print(f"{args.schedules:,} fault schedules on {', '.join(devices)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        soak_schedules(args.schedules, devices, random.Random(args.seed), Path(folder))
    for device, share in zip(devices, (1, 10, 100 if stand_in else 1), strict=False):
        print(f"{args.iterations // share:,} iterations on {device}", flush=True)
        soak_iterations(args.iterations // share, device)
    assert not (stand_in and stand_in.take_problems())
    where = "; cuda was the stand-in" if stand_in else ""
    print(f"No hang, wrong byte or leak in {time.perf_counter() - start:.0f} s{where}.")


if __name__ == "__main__":
    main()
