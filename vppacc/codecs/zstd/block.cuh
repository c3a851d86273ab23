// What the three kernels of the decoder pass on to each other. The format is that of RFC 8878.
//
// `zstd_list_blocks` walks each stream, and describes its blocks. `zstd_decode_blocks` decodes the
// literals and the sequences of all blocks at once, into scratch memory. `zstd_expand_blocks` then
// goes through each stream's blocks in turn, and makes their bytes.

#include "bytes.cuh"
#include "offsets.cuh"

constexpr u32 LARGEST_BLOCK = 128 << 10;
constexpr u32 MIN_MATCH = 3;
constexpr u32 UNSTATED = ~0u;

enum Literals : u32 { RAW, RUN, HUFFMAN, TREELESS };
enum Field : u32 { LITERAL_LENGTH, OFFSET, MATCH_LENGTH, FIELDS };
enum Mode : u32 { PREDEFINED, ONE_SYMBOL, DESCRIBED, REPEATED };

__device__ inline Mode mode_of(u32 field, u32 modes) { return Mode(modes >> (6 - 2 * field) & 3); }

// How far a block has come at the end of one of its sequences. It takes one word of scratch memory.
struct Progress {
  static constexpr u32 COUNT_BITS = 18;

  u32 literals;
  u32 matched;
  u32 offset;  // of that sequence: it may refer to the history at the block's start

  __device__ u64 packed() const {
    return literals | u64(matched) << COUNT_BITS | u64(offset) << 2 * COUNT_BITS;
  }

  __device__ static Progress unpacked(u64 word) {
    return {low_bits(word, COUNT_BITS), low_bits(word >> COUNT_BITS, COUNT_BITS),
            u32(word >> 2 * COUNT_BITS)};
  }
};
static_assert(2 * Progress::COUNT_BITS + OFFSET_BITS == 64, "a Progress fills its word");

// A raw block and a run count as blocks with such literals and no sequences.
struct alignas(16) Block {
  u32 row;      // of its stream, whose first block has this number too
  u32 next;     // the number of the stream's next block, or 0
  u32 largest;  // the most that it may decode to
  bool starts_frame, ends_frame, has_checksum, has_four_streams;
  u32 frame_size;  // or UNSTATED
  u32 checksum;
  u64 scratch;  // the word where its sequences go, and after them any literals that are not raw

  Literals literal_kind;
  u32 literal_count;
  Range literals;
  Range tree;  // the literals that begin with its Huffman tree, which may be an earlier block's

  u32 sequence_count;
  Range sequences;       // from the byte of modes on
  Range tables[FIELDS];  // likewise, of the block that gives each field its table

  // These two are known once its sequences are decoded.
  u32 matched;
  History history;
};
static_assert(sizeof(Block) == 112, "as _BLOCK_BYTES in launching.py");

// What has been handed out. Both start at zero, and may end beyond what there is.
struct Taken {
  u64 blocks;  // beyond the first of each stream
  u64 scratch;
};
