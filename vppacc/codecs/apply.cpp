// Takes each chunk through all its stages, on one core, while it is in that core's cache.
//
// A function that writes returns the number of bytes that it wrote, or NO_ROOM.

#include "checksums.h"
#include "framings/plan.cuh"
#include "shuffles/shuffle.h"
#include "shuffles/unshuffle.h"
#include "stage.h"
#include "workspace.h"

struct Recipe {  // as in recipes.py
  Plan plan;
  Compressor compress;
  Settings settings;
  i64 comes_shuffled;  // a device has shuffled its blocks

  i64 kind() const { return plan.chunk.layout; }
  bool is_checksum() const { return kind() == FLETCHER32 || kind() == CRC32C; }
};

// Blosc's form for a chunk that does not shrink. A device's shuffle has to be undone for it.
static i64 store(const Recipe& recipe, const u8* source, u8* out, Workspace& workspace) {
  const Chunk& chunk = recipe.plan.chunk;
  put_header(recipe.plan, size_if_stored(chunk), out);
  u8* const bytes = static_cast<u8*>(memcpy(out + chunk.header_size, source, chunk.nbytes));
  for (i64 number = 0; recipe.comes_shuffled && number < chunk.end_block; number++) {
    const Block block = block_of(chunk, number);
    if (block.shuffle == UNSHUFFLED) continue;
    u8* const shuffled = workspace.shuffled.of(block.size);
    u8* const spare = workspace.spare.of(block.size);
    if (!shuffled || !spare) return NO_ROOM;
    memcpy(shuffled, source + block.place, block.size);
    unshuffle(block, shuffled, spare, bytes + block.place);
  }
  return size_if_stored(chunk);
}

// Each of the block's streams, after its size.
static i64 write_block(const Recipe& recipe, const Block& block, const u8* bytes, u8* out,
                       Workspace& workspace) {
  const Chunk& chunk = recipe.plan.chunk;
  if (block.shuffle != UNSHUFFLED && !recipe.comes_shuffled) {
    u8* const shuffled = workspace.shuffled.of(block.size);
    u8* const spare = workspace.spare.of(block.size);
    if (!shuffled || !spare) return NO_ROOM;
    shuffle(block, bytes, spare, shuffled);
    bytes = shuffled;
  }
  Row streams[MOST_STREAMS];
  lay_out(chunk, block, streams);
  u8* at = out;
  for (const Row* row = streams; row < streams + chunk.streams && row->room; row++) {
    const u8* const raw = bytes + (row->place - block.place);
    i64 size = recipe.compress(raw, row->room, at + SIZE_WORD, recipe.settings);
    if (size == NO_ROOM) return NO_ROOM;
    if (stays_raw(chunk, size, row->room)) memcpy(at + SIZE_WORD, raw, size = row->room);
    put_size_word(chunk, size, at);
    at += SIZE_WORD + size;
  }
  return at - out;
}

static i64 write_framed(const Recipe& recipe, const u8* source, u8* out, Workspace& workspace) {
  const Chunk& chunk = recipe.plan.chunk;
  i64 at = start_of_streams(chunk);
  for (i64 number = 0; number < whole_blocks(chunk) && !must_be_stored(chunk, at); number++) {
    const Block block = block_of(chunk, number);
    const i64 size = write_block(recipe, block, source + block.place, out + at, workspace);
    if (size == NO_ROOM) return NO_ROOM;
    put_block_offset(chunk, number, at, out);
    at += size;
  }
  if (must_be_stored(chunk, at)) return store(recipe, source, out, workspace);
  const i64 rest = chunk.nbytes - chunk.blocked_bytes;
  memcpy(out + at, source + chunk.blocked_bytes, rest);
  put_header(recipe.plan, at + rest, out);
  return at + rest;
}

// Only a checksum may have the same `source` and `out`.
static i64 apply_one(const Recipe& recipe, const u8* source, i64 size, u8* out,
                     Workspace& workspace) {
  if (recipe.is_checksum()) {
    if (out != source) memcpy(out, source, size);
    put_little_endian(out + size,
                      recipe.kind() == CRC32C ? crc32c_value(out, size) : fletcher32(out, size));
    return size + CHECKSUM_BYTES;
  }
  if (recipe.kind() == SHUFFLE) {
    shuffle({0, size, recipe.plan.chunk.item_size, BY_BYTES}, source, nullptr, out);
    return size;
  }
  if (recipe.kind() == BARE) return recipe.compress(source, size, out, recipe.settings);
  return write_framed(recipe, source, out, workspace);
}

// No stage writes more than `room` bytes. A checksum is put after the bytes where they lie, so the
// last stage that moves them writes straight into `out`.
static i64 apply_all(const Recipe* recipes, i64 count, const u8* data, i64 size, u8* out, i64 room,
                     Workspace& workspace) {
  i64 last_to_move = count - 1;
  while (last_to_move && recipes[last_to_move].is_checksum()) last_to_move--;
  u8* target = nullptr;
  for (i64 number = 0, turn = 0; number < count && size != NO_ROOM; number++) {
    if (!target || !recipes[number].is_checksum())
      target = number == last_to_move ? out : workspace.between_stages[turn ^= 1].of(room);
    size = target ? apply_one(recipes[number], data, size, target, workspace) : NO_ROOM;
    data = target;
  }
  return size;
}

// The chunks go one after another into `out`, which has `room` bytes for each. `starts` and `ends`
// say where they lie in `source`, and `sizes` gets what they come to.
extern "C" i64 apply(const Recipe* recipes, i64 recipe_count, const u8* source, const i64* starts,
                     const i64* ends, i64 count, u8* out, i64 room, i64* sizes) {
  thread_local Workspace workspace;
  i64 at = 0;
  for (i64 i = 0; i < count && at != NO_ROOM; i++) {
    sizes[i] = apply_all(recipes, recipe_count, source + starts[i], ends[i] - starts[i], out + at,
                         room, workspace);
    at = sizes[i] == NO_ROOM ? NO_ROOM : at + sizes[i];
  }
  workspace.trim();
  return at;
}
