// Reads the headers of the chunks that a device is to decode.

#include "header.h"

// The device's tables are sized by a header only if the bytes that are there could bear it out.
static bool is_too_short(const Chunk& chunk, i64 most_expansion) {
  if (chunk.layout == STORED || chunk.layout == BARE) return false;
  const i64 size_words = SIZE_WORD * chunk.streams * (chunk.blocked_bytes / chunk.block_size);
  const i64 least = chunk.header_size + size_words + chunk.blocked_bytes / most_expansion;
  return chunk.end - chunk.start < least;
}

// Each chunk comes with its `start` and its `end`, and with the layout STORED if it skipped the
// stage. It stops at the first fault, and leaves that chunk's row in `culprit`.
extern "C" Fault read_headers(const Stage* stage, i64 most_expansion, const u8* source, i64 nbytes,
                              const Span* wanted, Chunk* chunks, i64 count, i64* culprit) {
  for (i64& row = *culprit = 0; row < count; row++) {
    Chunk& chunk = chunks[row];
    const Stage actual = chunk.layout == STORED ? Stage{STORED} : *stage;
    if (Fault fault = read_header(actual, source, chunk.start, chunk.end, nbytes, wanted[row], chunk))
      return fault;
    if (is_too_short(chunk, most_expansion)) return CUT_SHORT;
  }
  return SOUND;
}
