"""Gather the wheels and the test data that a GPU machine with no network lacks.

That machine is taken to be x86-64 Linux with CuPy, PyTorch, NumPy, h5py, pytest and the other usual
packages. The check installs the wheels in a temporary folder, and leaves its Python as it was.
"""

import argparse
import base64
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.gpu_check.commands import python
from tests.support import ROOT

FOLDER = ROOT / ".gpu-bundle"
LARGEST_MIB = 58
WANTED = ["deflate", "distributed", "google-crc32c", "hdf5plugin", "lz4", "netCDF4", "nvtx"]
WANTED += ["zarr", "zstandard"]
MACHINES_OWN = ["h5py", "numpy"]  # They are large, and its other packages were built for them.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def download_wheels(folder, python_version):
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python_version}"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    pip = [sys.executable, "-m", "pip", "download", "--dest", folder]
    subprocess.run([*pip, *options, *WANTED], check=True)
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0] in MACHINES_OWN:
            wheel.unlink()


def strip_debug_symbols(wheel):
    """Rewrite the wheel, with the same machine code and a true record of its files."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(wheel, folder, "zip")
        subprocess.run(["strip", "--strip-debug", *Path(folder).rglob("*.so")], check=True)
        files = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        contents = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    (record,) = (name for name in contents if name.endswith(".dist-info/RECORD"))
    del contents[record]
    rows = []
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()
            rows.append(f"{name},sha256={digest.rstrip('=')},{len(content)}\n")
        archive.writestr(record, "".join(rows) + f"{record},,\n")


def installation(bundle, site):
    """The batches of the step that puts the bundle's packages in `site`."""
    pip = ["-m", "pip", "--isolated", "install", "--quiet", "--target", site]
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    wheels = sorted(bundle.glob("wheels/*.whl"))
    return [[python("installing the bundle", *pip, *options, *wheels)]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check.bundle", description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version (default: 3.12)")
    args = parser.parse_args()
    data = Path(os.environ.get("VPPACC_TEST_DATA", ""))
    if not ((data / "arrays/bitshuffle.h5").exists() and any(data.glob("silesia/*.zip"))):
        parser.error("set VPPACC_TEST_DATA to the folder of test data")

    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "bundle")
        download_wheels(draft / "wheels", args.python)
        strip_debug_symbols(*draft.glob("wheels/hdf5plugin-*"))  # They are most of its 44 MiB.
        for path in filter(Path.is_file, data.rglob("*")):
            copy = draft / "data" / path.relative_to(data)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        mib = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file()) / 2**20
        if mib >= LARGEST_MIB:
            sys.exit(f"The bundle would have {mib:.1f} MiB, and must stay under {LARGEST_MIB}.")
        if FOLDER.exists():
            shutil.rmtree(FOLDER)
        shutil.move(draft, FOLDER)
    print(f"{FOLDER}: {mib:.1f} MiB")


if __name__ == "__main__":
    main()
