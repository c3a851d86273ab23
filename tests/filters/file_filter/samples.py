"""Items that are hard to filter, and what NumPy keeps of them."""

import numpy as np

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i2", ">u8"]
FLOATS = ["f2", "f4", "f8", ">f4"]


def awkward_values(dtype):
    """Values that a careless comparison takes for one another."""
    dtype = np.dtype(dtype)
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return np.array([0, 1, limits.min, limits.max, limits.max - 1, limits.max // 2 + 1], dtype)
    limits, bits = np.finfo(dtype.type), f"u{dtype.itemsize}"
    positive = [0, np.nan, np.inf, limits.smallest_subnormal, limits.smallest_normal, 0.1]
    signalling_nan = (np.array([np.inf], dtype.type).view(bits) + 1).view(dtype.type)
    values = np.concatenate([np.array(positive, dtype.type), signalling_nan])
    return np.concatenate([values, -values]).astype(dtype)


def mixture(dtype, size, drop=0, share=0.3, seed=0):
    """Random bits and awkward values, with about that `share` of `drop`."""
    random = np.random.default_rng(seed)
    items = np.frombuffer(random.bytes(size * np.dtype(dtype).itemsize), dtype).copy()
    awkward = random.random(size) < 0.5
    items[awkward] = random.choice(awkward_values(dtype), awkward.sum())
    items[random.random(size) < share] = drop
    return items


def kept_by_numpy(items, drop=0):
    with np.errstate(invalid="ignore"):
        return items[~np.isnan(items) if drop != drop else items != drop]


def write_files(folder, arrays):
    paths = [folder / f"in{number}" for number in range(len(arrays))]
    for path, items in zip(paths, arrays, strict=True):
        items.tofile(path)
    return paths
