"""Taking apart and validating the batches that pyarrow finds in a shadow, whose data is blank."""

from __future__ import annotations

import pyarrow as pa

from vppacc.arrow import _c_device, _retyping
from vppacc.arrow._shadow import NotInPlace, Shadow


def without_extensions(array: pa.Array) -> pa.Array:
    """Return the array that an extension array is stored as, and any other array as it is."""
    while isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array


def children(array: pa.Array) -> list[pa.Array]:
    """Return the arrays inside an array whose type has fields."""
    if isinstance(array, pa.RunEndEncodedArray):
        return [array.run_ends, array.values]
    if not isinstance(array, pa.StructArray | pa.UnionArray):
        return [array.values]
    fields = [array.field(index) for index in range(array.type.num_fields)]
    # pyarrow trims a field that is longer than its parent, and then counts its nulls again.
    # The shadow's bitmaps are blank, so every row of such a field would seem to be null.
    for index, field in enumerate(fields):
        if 0 < field.null_count == len(field) < _c_device.child_length(array, index):
            raise NotInPlace("a field is longer than the column that holds it")
    return fields


def checked_columns(
    shadow: Shadow, batch: pa.RecordBatch, substitutes: dict[int, pa.DataType]
) -> list[pa.Array]:
    """Validate the sizes in a batch, which pyarrow's reader does not, and return its columns.

    A column whose position is in `substitutes` gets the type that is given there.
    """
    lacks_run_ends = _lacks_run_ends(batch)
    columns = [
        _retyping.column_as(batch, n, substitutes[n]) if n in substitutes else batch.column(n)
        for n in range(batch.num_columns)
    ]
    if lacks_run_ends:
        for column in columns:
            _fetch_last_run_ends(shadow, column)
        batch.validate()
    return columns


def _lacks_run_ends(layout: pa.Array | pa.RecordBatch) -> bool:
    """Validate the sizes, and return whether that stopped at a run-end encoded array.

    The last run end of such an array is the one piece of data that the validation cannot do
    without. Whatever comes after it stays unchecked until it has been fetched.
    """
    try:
        layout.validate()
    except pa.ArrowInvalid as error:
        if "Last run end is 0" in str(error):
            return True
        raise
    return False


def _fetch_last_run_ends(shadow: Shadow, array: pa.Array) -> None:
    if not _lacks_run_ends(array):
        return
    array = without_extensions(array)
    for part in [array.dictionary] if isinstance(array, pa.DictionaryArray) else children(array):
        _fetch_last_run_ends(shadow, part)
    if isinstance(array, pa.RunEndEncodedArray) and _lacks_run_ends(array):
        ends, width = array.run_ends, array.type.run_end_type.byte_width
        shadow.fetch(shadow.start_of(ends.buffers()[1]) + (len(ends) - 1) * width, width)
