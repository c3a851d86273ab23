// Undoes the shuffle of a block, on one core.
//
// There are no intrinsics here: the loops are of the kinds that compilers turn into vector code.

#include "../host.h"
#include "block.cuh"
#include "transpose.h"

template <int ROWS>
static void interleave_fixed(const u8* __restrict__ rows, i64 length, u8* __restrict__ out) {
  for (i64 i = 0; i < length; i++)
    for (int row = 0; row < ROWS; row++) out[i * ROWS + row] = rows[row * length + i];
}

// Takes one byte from each of `count` rows in turn.
static void interleave(const u8* rows, i64 count, i64 length, u8* out) {
  if (count == 1) return interleave_fixed<1>(rows, length, out);
  if (count == 2) return interleave_fixed<2>(rows, length, out);
  if (count == 4) return interleave_fixed<4>(rows, length, out);
  if (count == 8) return interleave_fixed<8>(rows, length, out);
  for (i64 i = 0; i < length; i++)
    for (i64 row = 0; row < count; row++) out[i * count + row] = rows[row * length + i];
}

// Turns the eight rows that hold the bits of one byte of each item into one row of those bytes.
static void gather_bits(u8* rows, i64 length, u8* out) {
  transpose_each_column(rows, length);
  interleave_fixed<8>(rows, length, out);
}

// From `shuffled` into `out`, which is the block's own place. A shuffle of bits spoils `shuffled`,
// and needs as many bytes in `spare`.
static void unshuffle(const Block& block, u8* shuffled, u8* spare, u8* out) {
  const i64 items = block.size / block.item_size, whole = items * block.item_size;
  if (block.shuffle == BY_BITS)
    for (i64 byte = 0; byte < block.item_size; byte++)
      gather_bits(shuffled + byte * items, items / 8, spare + byte * items);
  interleave(block.shuffle == BY_BITS ? spare : shuffled, block.item_size, items, out);
  memcpy(out + whole, shuffled + whole, block.size - whole);
}
