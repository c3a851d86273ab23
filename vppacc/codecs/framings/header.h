// Checking the header of a chunk, which the host does wherever the chunk is decoded.

#include "../stage.h"
#include "chunk.cuh"

constexpr i64 HDF5_HEADER = 12, BLOSC_HEADER = 16;
constexpr i64 STORED_BLOCK = 64 << 10;  // so that many warps share the copy
constexpr i64 SHORTEST_SPLIT = 128;

static Fault as_stored(Chunk& chunk) {
  chunk.layout = STORED;
  chunk.block_size = STORED_BLOCK;
  return chunk.end - chunk.start - chunk.header_size < chunk.nbytes ? CUT_SHORT : SOUND;
}

// HDF5's LZ4 and bitshuffle filters declare the chunk's size, and that of its blocks.
static Fault read_hdf5(const u8* header, i64 item_size, Chunk& chunk) {
  if (chunk.end - chunk.start < (chunk.header_size = HDF5_HEADER)) return CUT_SHORT;
  if (big_endian(header) || big_endian(header + 4) != chunk.nbytes) return WRONG_SIZE;
  i64 block_size = big_endian(header + 8), group = 1;
  if (chunk.layout == BITSHUFFLE) {
    group = 8 * item_size;
    if (!block_size) block_size = group * max(8192 / group, 16ll);
    chunk.item_size = item_size;
    chunk.shuffle = BY_BITS;
  }
  chunk.blocked_bytes -= chunk.nbytes % group;
  chunk.block_size = min(block_size, max(chunk.blocked_bytes, group));
  return block_size && block_size % group == 0 ? SOUND : BAD_HEADER;
}

// In version 1 of Blosc, each chunk says for itself how it is shuffled, split and compressed.
static Fault read_blosc(const u8* header, i64 format, Chunk& chunk) {
  enum { BYTES = 1, COPIED = 2, BITS = 4, LATER_VERSION = 8, UNSPLIT = 16 };
  if (chunk.end - chunk.start < (chunk.header_size = BLOSC_HEADER)) return CUT_SHORT;
  const i64 flags = header[2], item_size = header[3], block_size = little_endian(header + 8);
  if (little_endian(header + 4) != chunk.nbytes) return WRONG_SIZE;
  if (little_endian(header + 12) > chunk.end - chunk.start) return CUT_SHORT;
  if (!item_size || !block_size || block_size > chunk.nbytes) return BAD_HEADER;
  if (header[0] != 2 || flags & LATER_VERSION) return FOREIGN;
  if (flags & COPIED) return as_stored(chunk);
  if (flags >> 5 != format || header[1] != 1) return FOREIGN;
  chunk.block_size = block_size;
  chunk.item_size = item_size;
  chunk.shuffle = flags & BYTES && item_size > 1 ? BY_BYTES : flags & BITS ? BY_BITS : UNSHUFFLED;
  const bool may_split = item_size <= MOST_STREAMS && block_size / item_size >= SHORTEST_SPLIT;
  chunk.streams = may_split && !(flags & UNSPLIT) ? item_size : 1;
  return block_size % chunk.streams ? BAD_HEADER : SOUND;
}

// The part of a decoded chunk that is wanted, in bytes.
struct Span {
  i64 start;
  i64 end;
};

// Describes the chunk in `source` from `start` to `end`, which must decode to `nbytes`.
static Fault read_header(const Stage& stage, const u8* source, i64 start, i64 end, i64 nbytes,
                         Span wanted, Chunk& chunk) {
  chunk = {Layout(stage.kind), 0, nbytes, nbytes, 1, UNSHUFFLED, 1, start, end, nbytes};
  const Fault fault = chunk.layout == BARE     ? SOUND
                      : chunk.layout == STORED ? as_stored(chunk)
                      : chunk.layout == BLOSC  ? read_blosc(source + start, stage.blosc_format, chunk)
                                               : read_hdf5(source + start, stage.item_size, chunk);
  if (fault) return fault;
  const auto block_at = [&](i64 byte) {
    return byte < chunk.blocked_bytes ? byte / chunk.block_size : whole_blocks(chunk);
  };
  chunk.first_block = block_at(wanted.start);
  chunk.end_block = block_at(wanted.end - 1) + 1;
  return SOUND;
}
