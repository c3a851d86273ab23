"""Reading a few fields of a FlatBuffer, the encoding of Arrow's metadata.

A field is known by its position in its table's declaration, in Arrow's `Message.fbs`,
`Schema.fbs` and `File.fbs`. Nothing here reads outside the data, however damaged that is.
"""

from __future__ import annotations

import struct
from typing import Any


class Table:
    """The table that the offset at `link` points to. By default, that is the root."""

    def __init__(self, data: bytes, link: int = 0) -> None:
        self._data = data
        self._start = self._follow(link)
        self._directory = self._start - self._number_at(self._start, "<i")

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def number(self, field: int, code: str) -> int:
        """Return a number with the `struct` format `code`. Writers leave out those that are 0."""
        place = self._place(field)
        return 0 if place is None else self._number_at(place, code)

    def table(self, field: int) -> Table:
        if (place := self._place(field)) is None:
            raise ValueError("a part of its metadata is missing")
        return Table(self._data, place)

    def records(self, field: int, code: str) -> list[tuple[Any, ...]]:
        """Return a vector of structs, each with the `struct` format `code`."""
        if (place := self._place(field)) is None:
            return []
        vector = self._follow(place)
        nbytes = self._number_at(vector, "<I") * struct.calcsize(code)
        return list(struct.iter_unpack(code, self._bytes_at(vector + 4, nbytes)))

    def _place(self, field: int) -> int | None:
        """The directory holds its own size, the table's size, and then each field's offset."""
        entry = 4 + 2 * field
        if entry >= self._number_at(self._directory, "<H"):
            return None
        offset = self._number_at(self._directory + entry, "<H")
        return self._start + offset if offset else None

    def _follow(self, link: int) -> int:
        return link + self._number_at(link, "<I")

    def _number_at(self, place: int, code: str) -> int:
        return int(struct.unpack(code, self._bytes_at(place, struct.calcsize(code)))[0])

    def _bytes_at(self, place: int, nbytes: int) -> bytes:
        if not 0 <= place <= len(self._data) - nbytes:
            raise ValueError("its metadata points outside itself")
        return self._data[place : place + nbytes]
