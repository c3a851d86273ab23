"""Reading a few fields of a FlatBuffer, the encoding of Arrow's metadata.

A field is known by its position in its table's declaration, in Arrow's `Message.fbs`,
`Schema.fbs` and `File.fbs`. Nothing here reads outside the data, however damaged that is.
"""

from __future__ import annotations

import struct

_OUTSIDE = "its metadata points outside itself"


class Table:
    """The table that the offset at `link` points to. By default, that is the root."""

    def __init__(self, data: bytes, link: int = 0) -> None:
        self._data = data
        self._start = self._follow(link)
        # A table's directory holds its own size, the table's size, and then each field's offset.
        directory = self._start - self._unpack("<i", self._start)[0]
        entries = self._unpack("<H", directory)[0] // 2
        self._offsets = self._unpack(f"<{entries}H", directory)[2:]

    def has(self, field: int) -> bool:
        return field < len(self._offsets) and self._offsets[field] != 0

    def number(self, field: int, code: str) -> int:
        """Return a number with the `struct` format `code`. Writers leave out those that are 0."""
        return self._unpack(code, self._place(field))[0] if self.has(field) else 0

    def table(self, field: int) -> Table:
        if not self.has(field):
            raise ValueError("a part of its metadata is missing")
        return Table(self._data, self._place(field))

    def records(self, field: int, code: str) -> list[tuple[int, ...]]:
        """Return a vector of structs, each with the `struct` format `code`."""
        if not self.has(field):
            return []
        vector = self._follow(self._place(field))
        start = vector + 4
        end = start + self._unpack("<I", vector)[0] * struct.calcsize(code)
        if end > len(self._data):
            raise ValueError(_OUTSIDE)
        return list(struct.iter_unpack(code, self._data[start:end]))

    def _place(self, field: int) -> int:
        return self._start + self._offsets[field]

    def _follow(self, link: int) -> int:
        return link + self._unpack("<I", link)[0]

    def _unpack(self, code: str, place: int) -> tuple[int, ...]:
        if not 0 <= place <= len(self._data) - struct.calcsize(code):
            raise ValueError(_OUTSIDE)
        return struct.unpack_from(code, self._data, place)
