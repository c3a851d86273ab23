"""The numbers with a meaning in a table of bare blocks and in its statuses, as in common.cuh."""

UNCOMPRESSED = 1 << 62
"""Added to a row's size: the block's bytes are copied as they are."""
BAD_BLOCK = -1
"""A status: the block is damaged, or decodes to more than its room."""
BAD_ROW = -2
"""A status: the row reaches outside the arrays, or has a size or a room of 2 GiB or more."""
BAD_CHECKSUM = -3
"""A status that only the blocks of a frame can get."""
LARGEST_BLOCK = (1 << 31) - 1
