// A row of the table of blocks that are to be shuffled or unshuffled.

#include "../common.cuh"

enum Shuffle : i64 { UNSHUFFLED, BY_BYTES, BY_BITS };

// A decoded block of n items, and how it is shuffled.
//   BY_BYTES: byte j of item i lies at j * n + i.
//   BY_BITS: there are 8 rows of n / 8 bytes for each byte of an item. Row 8 * j + k holds bit k of
//     byte j of every item, and item i is bit i % 8 of its byte i / 8.
// Bytes after the last whole item stay where they are.
struct Block {
  i64 place;
  i64 size;
  i64 item_size;
  Shuffle shuffle;
};
