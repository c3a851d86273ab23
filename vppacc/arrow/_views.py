"""A batch and its columns, as views of device memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

import vppacc as vpp
from vppacc.arrow import _c_device, _layouts, _retyping
from vppacc.arrow._shadow import NotInPlace, Shadow

_LARGE_OFFSETS = (pa.types.is_large_list, pa.types.is_large_binary, pa.types.is_large_string)
_SMALL_OFFSETS = (pa.types.is_list, pa.types.is_map, pa.types.is_binary, pa.types.is_string)


def _with_extensions(storage: pa.Array, kind: pa.DataType) -> pa.Array:
    if not isinstance(kind, pa.BaseExtensionType):
        return storage
    return kind.wrap_array(_with_extensions(storage, kind.storage_type))


def _item_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """The NumPy type of a fixed-width type's stored items."""
    if pa.types.is_dictionary(kind):
        return _item_dtype(kind.index_type)
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if pa.types.is_unsigned_integer(kind):
        return np.dtype(f"u{kind.byte_width}")
    if pa.types.is_interval(kind) or pa.types.is_fixed_size_binary(kind):
        return np.dtype((np.uint8, (kind.byte_width,)))
    if pa.types.is_signed_integer(kind) or pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        words = kind.byte_width // 8
        return np.dtype((np.int64, (words,)) if words > 1 else f"i{kind.byte_width}")
    return None


class DeviceColumn:
    """One Arrow array in device memory, from a `DeviceBatch`. `len()` is its number of rows.

    Its buffers are views that keep the whole batch's memory alive.

    Example:
        >>> batch = arrow.read_batch(arrow.write_batch(pa.record_batch({"item": ["tea", "ham"]})))
        >>> column = batch["item"]
        >>> column.offsets.to_numpy().tolist(), column.values.to_numpy().tobytes()[:6]
        ([0, 3, 6], b'teaham')
    """

    def __init__(self, shadow: Shadow, layout: pa.Array, declared: pa.DataType) -> None:
        self._shadow = shadow
        self._layout = layout
        self._type = declared  # the layout may have a substitute, which pyarrow has a class for
        layout = _layouts.without_extensions(layout)
        self._storage_type = kind = layout.type
        own = layout.buffers()[: kind.num_buffers if kind.num_fields else None]
        self._buffers = [shadow.on_device(buffer) for buffer in own]
        if len(own) > 1 and (skew := shadow.skew_of(own[1])):
            dtypes = _item_dtype(kind), self._offset_dtype()
            if any(dtype is not None and skew % dtype.alignment for dtype in dtypes):
                raise NotInPlace("its buffers are not aligned")
        self._children: list[DeviceColumn] = []
        self._dictionary: DeviceColumn | None = None
        if kind.num_fields:
            stored = _retyping.storage_type(declared)
            for index, child in enumerate(_layouts.children(layout)):
                self._children.append(DeviceColumn(shadow, child, stored.field(index).type))
        elif isinstance(kind, pa.DictionaryType):
            value_type = _retyping.storage_type(declared).value_type
            self._dictionary = DeviceColumn(shadow, layout.dictionary, value_type)

    def __repr__(self) -> str:
        return f"<DeviceColumn of {len(self):,} {self.type} on {self.device}>"

    def __len__(self) -> int:
        return len(self._layout)

    @property
    def device(self) -> vpp.Device:
        """The device that holds the data."""
        return self._shadow.data.device

    @property
    def type(self) -> pa.DataType:
        """The Arrow type of the rows."""
        return self._type

    @property
    def null_count(self) -> int:
        """The number of rows that are null."""
        return int(self._layout.null_count)

    @property
    def buffers(self) -> list[vpp.DeviceBuffer | None]:
        """Its own buffers as bytes, padding included, in the order that pyarrow lists them."""
        return [None if buffer is None else buffer[:] for buffer in self._buffers]

    @property
    def children(self) -> list[DeviceColumn]:
        """The columns inside a list, map, struct, union or run-end encoded one."""
        return list(self._children)

    @property
    def dictionary(self) -> DeviceColumn | None:
        """The values that a dictionary column's indices refer to. `None` for other types."""
        return self._dictionary

    @property
    def validity(self) -> vpp.DeviceBuffer | None:
        """A bit for each row, lowest first, that is 0 for a null. `None` if there is no bitmap."""
        if self._buffers[0] is None or not self.null_count:
            return None
        return self._items(0, -(-len(self) // 8), np.dtype(np.uint8))

    @property
    def values(self) -> vpp.DeviceBuffer:
        """A fixed-width column's items, or a dictionary's indices. A null's item is arbitrary.

        For strings and binaries it is their bytes, and for booleans their bits.

        Raises:
            TypeError: The type has no flat values, like a list. Use `children` or `buffers`.
        """
        kind = self._storage_type
        if (dtype := _item_dtype(kind)) is not None:
            return self._items(1, len(self), dtype)
        if pa.types.is_boolean(kind):
            return self._items(1, -(-len(self) // 8), np.dtype(np.uint8))
        if self._offset_dtype() is not None and not self._children:
            return self._bytes(2)[:]
        raise TypeError(f"A column of {self.type} has no flat values. Use its children or buffers.")

    @property
    def offsets(self) -> vpp.DeviceBuffer:
        """Where each string, binary, list or map starts, and where the last one ends.

        Raises:
            TypeError: The column has another type.
        """
        if (dtype := self._offset_dtype()) is None:
            raise TypeError(f"A column of {self.type} has no offsets. Use its values or buffers.")
        if not len(self) and not len(self._bytes(1)):  # writers may leave the lone zero out
            return self.device.upload(np.zeros(1, dtype))
        return self._items(1, len(self) + 1, dtype)

    def _offset_dtype(self) -> np.dtype[Any] | None:
        for tests, dtype in ((_SMALL_OFFSETS, np.int32), (_LARGE_OFFSETS, np.int64)):
            if any(test(self._storage_type) for test in tests):
                return np.dtype(dtype)
        return None

    def _bytes(self, index: int) -> vpp.DeviceBuffer:
        buffer = self._buffers[index]
        return self._shadow.data[:0] if buffer is None else buffer

    def _items(self, index: int, count: int, dtype: np.dtype[Any]) -> vpp.DeviceBuffer:
        piece = self._bytes(index)[: count * dtype.itemsize]
        return piece.view(dtype.base, (count, *dtype.shape))

    def to_pyarrow(self) -> pa.Array:
        """Copy the column to the host, as a pyarrow array.

        Raises:
            TypeError: It holds year-month or day-time intervals, and pyarrow is older than 27.
        """
        array = self._download()
        return array if array.type == self.type else _retyping.array_as(array, self.type)

    def _download(self) -> pa.Array:
        """Copy the column to the host, with the type of its layout."""
        kind, rows, nulls = self._storage_type, len(self), self.null_count
        buffers = [None if b is None else pa.py_buffer(b.to_numpy()) for b in self._buffers]
        if self._dictionary is not None:
            dictionary = self._dictionary._download()
            array = pa.DictionaryArray.from_buffers(kind, rows, buffers, dictionary, nulls)
        else:
            children = [child._download() for child in self._children]
            array = pa.Array.from_buffers(kind, rows, buffers, nulls, children=children)
        return _with_extensions(array, self._layout.type)

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **options: Any
    ) -> tuple[object, object]:
        """Wait for the device, and export this without a copy by Arrow's C Device interface."""
        return self.type.__arrow_c_schema__(), _c_device.export(self._shadow, self._layout, options)


class DeviceBatch:
    """A record batch in device memory, from `read_batch` or `read_batches`.

    `batch["name"]` and `batch[0]` are its columns. It keeps the buffer's memory alive.
    """

    def __init__(self, shadow: Shadow, layout: pa.RecordBatch, columns: list[DeviceColumn]) -> None:
        self._shadow = shadow
        self._layout = layout
        self._columns = columns

    def __repr__(self) -> str:
        return f"<DeviceBatch of {self.num_rows:,} rows of {self.schema.names} on {self.device}>"

    @property
    def device(self) -> vpp.Device:
        """The device that holds the data."""
        return self._shadow.data.device

    @property
    def schema(self) -> pa.Schema:
        """The names and types of the columns."""
        return self._layout.schema

    @property
    def num_rows(self) -> int:
        """The number of rows."""
        return int(self._layout.num_rows)

    @property
    def columns(self) -> list[DeviceColumn]:
        """The columns, in the schema's order."""
        return list(self._columns)

    def __getitem__(self, key: int | str) -> DeviceColumn:
        """Return a column by its position or its name.

        Raises:
            IndexError: There is no column at that position.
            KeyError: No column has that name, or several have.
        """
        if not isinstance(key, str):
            return self._columns[key]
        found = self.schema.get_all_field_indices(key)
        if len(found) != 1:
            raise KeyError(f"{len(found)} columns are named {key!r}. See schema, or use a number.")
        return self._columns[int(found[0])]

    def to_pyarrow(self) -> pa.RecordBatch:
        """Copy the batch to the host, as a pyarrow record batch."""
        if not self._columns:
            return self._layout.select([])  # `from_arrays` would lose the number of rows
        arrays = [column._download() for column in self._columns]
        if [array.type for array in arrays] == self.schema.types:
            return pa.RecordBatch.from_arrays(arrays, schema=self.schema)
        return _retyping.batch_as(pa.record_batch(arrays, self.schema.names), self.schema)

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **options: Any
    ) -> tuple[object, object]:
        """Wait for the device, and export this without a copy by Arrow's C Device interface."""
        capsule = _c_device.export(self._shadow, self._layout, options)
        return self.schema.__arrow_c_schema__(), capsule


def views_of(shadow: Shadow, schema: pa.Schema, layouts: list[pa.RecordBatch]) -> list[DeviceBatch]:
    """Return the batches on the device that pyarrow has found in the shadow.

    Raises:
        NotInPlace: A kernel could not use one of them where it lies.
    """
    types = schema.types
    substitutes = _retyping.substitutes_for(types)

    def view_of(layout: pa.RecordBatch) -> DeviceBatch:
        arrays = zip(_layouts.checked_columns(shadow, layout, substitutes), types, strict=True)
        columns = [DeviceColumn(shadow, array, kind) for array, kind in arrays]
        return DeviceBatch(shadow, layout, columns)

    return [view_of(layout) for layout in layouts]
