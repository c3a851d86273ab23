"""Rows of a made-up table, in the forms that databases and their dumps give them.

Keys and amounts are unique. Other fields repeat, but often only after several KiB, so a compressor
finds them only if it remembers that far back.
"""

import json
import string
import struct

import numpy as np

_ALPHABET = np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8)


def _rows(distinct, seed):
    """Endless rows, whose repeated fields have `distinct` values each."""
    chance = np.random.default_rng(seed)

    def letters(count):
        return chance.choice(_ALPHABET, count).tobytes().decode()

    names = [letters(20) for _ in range(distinct)]
    addresses = [letters(chance.integers(2, 80)) for _ in range(distinct)]
    prices = chance.integers(10**9, size=distinct) / 100
    key = 0
    while True:
        key += int(chance.integers(1, 9))
        name, address, price = chance.integers(distinct, size=3)
        month, day, year, amount = chance.integers([1, 1, 1900, 0], [13, 29, 2000, 10**9]).tolist()
        date = f"{year}-{month:02}-{day:02}"
        yield key, amount, float(prices[price]), date, letters(10), names[name], addresses[address]


def _binary(key, amount, price, *texts):
    counted = b"".join(bytes([len(text)]) + text.encode() for text in texts)
    return struct.pack("<HIId", len(counted), key, amount, price) + counted


_COLUMNS = "key", "amount", "price", "date", "code", "name", "address"
FORMS = {
    "binary": _binary,
    "csv": lambda *row: f"{','.join(map(str, row))}\n".encode(),
    "fixed-width": lambda *row: "{:10}{:10}{:12.2f} {:12}{:12}{:24}{:80}\n".format(*row).encode(),
    "json": lambda *row: f"{json.dumps(dict(zip(_COLUMNS, row, strict=True)))}\n".encode(),
    "sql": lambda *row: f"INSERT INTO orders VALUES {row};\n".encode(),
}


def table(form, size, distinct=100, seed=0):
    data = bytearray()
    rows = _rows(distinct, seed)
    while len(data) < size:
        data += FORMS[form](*next(rows))
    return bytes(data[:size])


def records(record_size, field_size, distinct, size, seed=0):
    """An array of structures: a key, then repeated fields with two unique bytes after each."""
    chance = np.random.default_rng(seed)
    count = size // record_size
    rows = chance.integers(256, size=(count, record_size), dtype=np.uint8)
    rows[:, :4] = np.arange(count, dtype="<u4")[:, None].view(np.uint8)
    for start in range(4, record_size - field_size + 1, field_size + 2):
        values = chance.integers(256, size=(distinct, field_size), dtype=np.uint8)
        rows[:, start : start + field_size] = chance.choice(values, count)
    return rows.tobytes()
