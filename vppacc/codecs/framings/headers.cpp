// Reads the headers of the chunks that a device is to decode.

#include "../entry.h"
#include "header.h"

// What the wanted blocks of a chunk come to.
struct Summary {  // as in `Decoding`, in framing.py
  Span decoded;
  i64 first_row;
  i64 end_row;
  i64 shuffled_block;  // the size of its blocks if they are shuffled, else 0
};
static_assert(sizeof(Summary) == 5 * sizeof(i64) && sizeof(Chunk) == 14 * sizeof(i64),
              "framing.py counts their columns");

// The device's tables are sized by a header only if the bytes that are there could bear it out.
static bool is_too_short(const Chunk& chunk, i64 most_expansion) {
  if (chunk.layout == STORED || chunk.layout == BARE) return false;
  const i64 size_words = SIZE_WORD * chunk.streams * (chunk.blocked_bytes / chunk.block_size);
  const i64 least = chunk.header_size + size_words + chunk.blocked_bytes / most_expansion;
  return chunk.end - chunk.start < least;
}

// A shuffle before a bare codec spans the chunk, which is therefore one block.
static void add_shuffle(i64 item_size, Chunk& chunk) {
  chunk.shuffle = BY_BYTES;
  chunk.item_size = item_size;
  chunk.block_size = chunk.nbytes;
  chunk.first_block = 0;
  chunk.end_block = 1;
}

// The chunk has no origin yet.
static Summary summary_of(const Chunk& chunk) {
  const Block first = block_of(chunk, chunk.first_block);
  const Block last = block_of(chunk, chunk.end_block - 1);
  const i64 rows = (chunk.end_block - chunk.first_block) * chunk.streams;
  return {{first.place, last.place + last.size},
          chunk.first_row,
          chunk.first_row + rows,
          chunk.shuffle == UNSHUFFLED ? 0 : chunk.block_size};
}

// The last stage has the codec, and any before it is a shuffle. `wanted` and the chunks' origins go
// by the entries' numbers. It stops at the first fault, and leaves that chunk's row in `culprit`.
extern "C" Fault read_headers(const Stage* stages, i64 last, i64 most_expansion, i64 nbytes,
                              const u8* source, const Entry* entries, i64 count, const Span* wanted,
                              Chunk* chunks, Summary* summaries, i64* culprit) {
  for (i64& row = *culprit = 0; row < count; row++) {
    const auto [number, start, size, skipped] = entries[row];
    const Stage stage = skipped >> last & 1 ? Stage{STORED} : stages[last];
    Chunk& chunk = chunks[row];
    const i64 end = start + size;
    if (Fault fault = read_header(stage, source, start, end, nbytes, wanted[number], chunk))
      return fault;
    if (is_too_short(chunk, most_expansion)) return CUT_SHORT;
    if (last && !(skipped & 1)) add_shuffle(stages[0].item_size, chunk);
    chunk.first_row = row ? summaries[row - 1].end_row : 0;
    summaries[row] = summary_of(chunk);
    chunk.origin = number * nbytes;
  }
  return SOUND;
}
