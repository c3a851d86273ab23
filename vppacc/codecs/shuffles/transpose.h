// The heart of the shuffle of bits on the host. It is its own inverse.

#include "../host.h"

typedef u64 Vector __attribute__((vector_size(32)));

// The bytes in the same column of eight rows are a matrix of bits. This transposes one for each
// byte of `Columns`, by exchanging the corners of every 2 x 2 square, every 4 x 4, and the whole.
template <class Columns> static inline void transpose_bits(u8* rows, i64 length) {
  const u64 corners[] = {0x5555555555555555, 0x3333333333333333, 0x0f0f0f0f0f0f0f0f};
  Columns bits[8];
#pragma GCC unroll 8
  for (int row = 0; row < 8; row++) memcpy(&bits[row], rows + row * length, sizeof(Columns));
#pragma GCC unroll 3
  for (int level = 0; level < 3; level++) {
    const int side = 1 << level;
#pragma GCC unroll 8
    for (int row = 0; row < 8; row++) {
      if (row & side) continue;
      const Columns different = (bits[row] >> side ^ bits[row + side]) & corners[level];
      bits[row] ^= different << side;
      bits[row + side] ^= different;
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < 8; row++) memcpy(rows + row * length, &bits[row], sizeof(Columns));
}

static void transpose_each_column(u8* rows, i64 length) {
  i64 column = 0;
  for (; column + i64(sizeof(Vector)) <= length; column += sizeof(Vector))
    transpose_bits<Vector>(rows + column, length);
  for (; column < length; column++) transpose_bits<u8>(rows + column, length);
}
