// What the kernels in this folder share. It is put in front of each when that is compiled.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// As in _headers.py.
enum Layout : i64 { STORED, BLOSC, BITSHUFFLE, PLAIN_LZ4 };
enum Shuffle : i64 { UNSHUFFLED, BY_BYTES, BY_BITS };

// The host has checked all of this. Nothing else in a chunk can be trusted.
struct Chunk {
  Layout layout;
  i64 header_size;
  i64 block_size;
  i64 blocked_bytes;  // the few bytes after these are stored as they are, and count as a block
  i64 item_size;
  Shuffle shuffle;
  i64 streams;  // in a full block

  i64 start;  // in the upload
  i64 end;
  i64 nbytes;  // when it is decoded
  i64 first_block;  // of those that are wanted
  i64 end_block;
  i64 origin;  // where its first byte would go in the output
  i64 first_row;  // of the two tables below, which have `streams` rows for each wanted block
};

// A row of the table that lz4.decompress_bare_blocks takes.
struct Stream {
  i64 start;
  i64 size;
  i64 place;
  i64 room;
};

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
