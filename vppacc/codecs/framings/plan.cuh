// What is written around the streams of a chunk, by the host and the device alike.

#include "chunk.cuh"

// How every chunk of an array is to be written. The layout STORED is that of Blosc.
struct Plan {  // as in plan.py
  Chunk chunk;
  i64 blosc_flags;
};

__device__ inline void put_little_endian(u8* at, u32 word) {
  for (int i = 0; i < 4; i++) at[i] = word >> 8 * i;
}

__device__ inline void put_big_endian(u8* at, u32 word) {
  for (int i = 0; i < 4; i++) at[3 - i] = word >> 8 * i;
}

// Blosc has the offsets of its blocks between the header and this.
__device__ inline i64 start_of_streams(const Chunk& chunk) {
  return chunk.header_size + (chunk.layout == BLOSC ? SIZE_WORD * whole_blocks(chunk) : 0);
}

__device__ inline void put_block_offset(const Chunk& chunk, i64 number, i64 offset, u8* out) {
  if (chunk.layout == BLOSC)
    put_little_endian(out + chunk.header_size + SIZE_WORD * number, offset);
}

__device__ inline void put_size_word(const Chunk& chunk, i64 size, u8* at) {
  if (chunk.layout == BLOSC) return put_little_endian(at, size);
  put_big_endian(at, size);
}

// Except in bitshuffle, a stream that did not shrink gives way to the bytes that it was made from.
__device__ inline bool stays_raw(const Chunk& chunk, i64 compressed_size, i64 raw_size) {
  return chunk.layout != BITSHUFFLE && compressed_size >= raw_size;
}

__device__ inline i64 size_if_stored(const Chunk& chunk) {
  return chunk.header_size + chunk.nbytes;
}

// Blosc does the same with a whole chunk, whose bytes are then not shuffled either.
__device__ inline bool must_be_stored(const Chunk& chunk, i64 size) {
  return chunk.layout == STORED || (chunk.layout == BLOSC && size >= size_if_stored(chunk));
}

// `size` is that of the whole chunk, as it is written.
__device__ inline void put_header(const Plan& plan, i64 size, u8* out) {
  const Chunk& chunk = plan.chunk;
  if (chunk.layout == BITSHUFFLE || chunk.layout == PLAIN_LZ4) {
    put_big_endian(out, 0);
    put_big_endian(out + 4, chunk.nbytes);
    put_big_endian(out + 8, chunk.block_size);
    return;
  }
  constexpr u8 VERSION = 2, CODECS_VERSION = 1, COPIED = 2;
  out[0] = VERSION;
  out[1] = CODECS_VERSION;
  out[2] = plan.blosc_flags | (must_be_stored(chunk, size) ? COPIED : 0);
  out[3] = chunk.item_size;
  put_little_endian(out + 4, chunk.nbytes);
  put_little_endian(out + 8, chunk.block_size);
  put_little_endian(out + 12, size);
}
