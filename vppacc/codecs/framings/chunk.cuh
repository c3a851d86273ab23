// Where the streams of a chunk are, for the host and the device alike.
//
// A chunk decodes block by block. A block is stored as one or more streams, and its bytes may have
// been shuffled before they were compressed.

#include "../shuffles/block.cuh"

enum Layout : i64 { STORED, BARE, BLOSC, BITSHUFFLE, PLAIN_LZ4 };  // as `Kind` in stages.py

// `read_header` has checked all of this. Nothing else in a chunk can be trusted.
struct Chunk {  // as its columns in framing.py
  Layout layout;
  i64 header_size;
  i64 block_size;
  i64 blocked_bytes;  // the few bytes after these are stored as they are, and count as a block
  i64 item_size;
  Shuffle shuffle;
  i64 streams;  // in a full block

  i64 start;  // in the source
  i64 end;
  i64 nbytes;  // when it is decoded
  i64 first_block;  // of those that are wanted
  i64 end_block;
  i64 origin;  // where its first byte would go in the target
  i64 first_row;  // of the device's two tables, which have `streams` rows for each wanted block
};

constexpr i64 MISSING = -1;  // the size of a stream that has not been found
constexpr i64 SIZE_WORD = 4;
constexpr i64 MOST_STREAMS = 16;

__device__ inline u32 little_endian(const u8* at) {
  return at[0] | at[1] << 8 | at[2] << 16 | u32(at[3]) << 24;
}

__device__ inline u32 big_endian(const u8* at) {
  return at[3] | at[2] << 8 | at[1] << 16 | u32(at[0]) << 24;
}

// How many there are, without the few bytes at the end.
__device__ inline i64 whole_blocks(const Chunk& chunk) {
  return (chunk.blocked_bytes + chunk.block_size - 1) / chunk.block_size;
}

__device__ inline Block block_of(const Chunk& chunk, i64 number) {
  const i64 start = number * chunk.block_size;
  if (start >= chunk.blocked_bytes)
    return {chunk.origin + chunk.blocked_bytes, chunk.nbytes - chunk.blocked_bytes, 1, UNSHUFFLED};
  const i64 size = min(chunk.block_size, chunk.blocked_bytes - start);
  // Blosc does not shuffle the bits of a block whose items do not come in eights.
  const bool skipped = chunk.shuffle == BY_BITS && size / chunk.item_size % 8;
  return {chunk.origin + start, size, chunk.item_size, skipped ? UNSHUFFLED : chunk.shuffle};
}

// Gives each of a block's streams its room, and marks it as missing. Only a full block is split.
__device__ inline void lay_out(const Chunk& chunk, const Block& block, Row* streams) {
  const i64 count = block.size == chunk.block_size ? chunk.streams : 1;
  const i64 room = block.size / count;
  for (i64 i = 0; i < chunk.streams; i++)
    streams[i] =
        i < count ? Row{0, MISSING, block.place + i * room, room} : Row{0, UNCOMPRESSED, 0, 0};
}

// Except in bitshuffle, a stream that fills its room is not compressed.
__device__ inline void found(const Chunk& chunk, i64 at, i64 size, Row& stream) {
  const bool is_stored = chunk.layout != BITSHUFFLE && size == stream.room;
  stream.start = at;
  stream.flagged_size = is_stored ? size + UNCOMPRESSED : size;
}

// The few bytes after bitshuffle's last block have no size before them.
__device__ inline void find_rest(const Chunk& chunk, i64 at, Row& stream) {
  if (stream.room > chunk.end - at) return;
  stream.start = at;
  stream.flagged_size = stream.room + UNCOMPRESSED;
}

// Blosc starts with the offset of each block. There lie its streams, each after its size.
__device__ inline void find_blosc(const u8* data, const Chunk& chunk, i64 number, Row* streams) {
  const i64 entry = chunk.start + chunk.header_size + SIZE_WORD * number;
  if (entry + SIZE_WORD > chunk.end) return;
  i64 at = chunk.start + little_endian(data + entry);
  for (i64 i = 0; i < chunk.streams && streams[i].room && at + SIZE_WORD <= chunk.end; i++) {
    const i64 size = little_endian(data + at);
    at += SIZE_WORD;
    if (size > chunk.end - at) return;
    found(chunk, at, size, streams[i]);
    at += size;
  }
}
