// Shuffles a block, on one core. Like unshuffle.h, it leaves the vector code to the compiler.

#include "../host.h"
#include "block.cuh"
#include "transpose.h"

template <int ROWS> static void deal_fixed(const u8* __restrict__ in, i64 length, u8* rows) {
#pragma GCC ivdep  // or it would test each pair of rows for an overlap, and give up on eight
  for (i64 i = 0; i < length; i++)
    for (int row = 0; row < ROWS; row++) rows[row * length + i] = in[i * ROWS + row];
}

// Gives one byte to each of `count` rows in turn.
static void deal(const u8* in, i64 count, i64 length, u8* rows) {
  if (count == 1) return deal_fixed<1>(in, length, rows);
  if (count == 2) return deal_fixed<2>(in, length, rows);
  if (count == 4) return deal_fixed<4>(in, length, rows);
  if (count == 8) return deal_fixed<8>(in, length, rows);
  if (count == 16) return deal_fixed<16>(in, length, rows);
  // Rows may share a set of the cache, so each gets a whole line before the next has its turn.
  for (i64 first = 0; first < length; first += LINE)
    for (i64 row = 0; row < count; row++)
      for (i64 i = first; i < min(first + LINE, length); i++)
        rows[row * length + i] = in[i * count + row];
}

// Turns a row that holds one byte of each item into the eight rows of those bytes' bits.
static void scatter_bits(const u8* in, i64 length, u8* rows) {
  deal_fixed<8>(in, length, rows);
  transpose_each_column(rows, length);
}

// From `in`, which is the block's own place, into `out`. A shuffle of bits needs as many bytes in
// `spare`.
static void shuffle(const Block& block, const u8* in, u8* spare, u8* out) {
  const i64 items = block.size / block.item_size, whole = items * block.item_size;
  deal(in, block.item_size, items, block.shuffle == BY_BITS ? spare : out);
  if (block.shuffle == BY_BITS)
    for (i64 byte = 0; byte < block.item_size; byte++)
      scatter_bits(spare + byte * items, items / 8, out + byte * items);
  memcpy(out + whole, in + whole, block.size - whole);
}
