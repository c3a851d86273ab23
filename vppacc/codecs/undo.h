// Takes one chunk back through all its stages, on one core, while it is in that core's cache.

#include "checksums.h"
#include "framings/header.h"
#include "shuffles/unshuffle.h"
#include "workspace.h"

// What is asked of one chunk.
struct Request {
  const Stage* stages;  // in the order in which they were written
  i64 count;
  u64 skipped;  // a bit for each stage that this chunk did not go through
  i64 nbytes;
  Span wanted;  // other bytes may be left undefined
  u8* target;   // if it is null, the chunk may end up anywhere
  // Room to list the blocks of the first stage, whose shuffle is then left for a device to undo.
  Block* left;
  i64 most_left;

  bool went_through(i64 stage) const { return !(skipped >> stage & 1); }
};

static Fault decode_stream(Decoder decoder, const u8* source, const Row& row, u8* target) {
  if (row.flagged_size == MISSING) return BAD_STREAM;
  if (!row.is_compressed()) return memcpy(target, source + row.start, row.room), SOUND;
  const i64 written = decoder(source + row.start, row.size(), target, row.room);
  return written == row.room ? SOUND : written == NO_ROOM ? NO_MEMORY : BAD_STREAM;
}

// `at` is where the block before this one ended, in the layouts that can only be walked.
static void find_streams(const u8* source, const Chunk& chunk, i64 number, i64& at, Row* streams) {
  if (chunk.layout == BLOSC) return find_blosc(source, chunk, number, streams);
  if (chunk.layout == BARE) return void(streams->flagged_size = chunk.end);
  if (chunk.layout == STORED) return find_rest(chunk, chunk.header_size + streams->place, *streams);
  if (number == whole_blocks(chunk)) return find_rest(chunk, at, *streams);
  if (SIZE_WORD > chunk.end - at) return;
  const i64 size = big_endian(source + at);
  at += SIZE_WORD + size;
  if (at <= chunk.end) found(chunk, at - size, size, *streams);
}

// With `left`, the blocks are listed there and stay shuffled.
static Fault decode_blocks(const Chunk& chunk, Decoder decoder, const u8* source, u8* target,
                           Block* left, Workspace& workspace) {
  for (i64 number = 0, at = chunk.header_size; number < chunk.end_block; number++) {
    const Block block = block_of(chunk, number);
    Row streams[MOST_STREAMS];
    lay_out(chunk, block, streams);
    find_streams(source, chunk, number, at, streams);
    if (number < chunk.first_block) continue;
    const bool unshuffles = block.shuffle != UNSHUFFLED && !left;
    u8* const decoded = unshuffles ? workspace.shuffled.of(block.size) : target + block.place;
    u8* const spare = unshuffles ? workspace.spare.of(block.size) : decoded;
    if (!decoded || !spare) return NO_MEMORY;
    for (const Row* row = streams; row < streams + chunk.streams && row->room; row++)
      if (Fault fault = decode_stream(decoder, source, *row, decoded + row->place - block.place))
        return fault;
    if (unshuffles) unshuffle(block, decoded, spare, target + block.place);
    if (left) left[number] = block;
  }
  return SOUND;
}

// From `size` bytes in `source` to `nbytes` in `target`.
static Fault undo_compression(const Request& request, i64 number, const u8* source, i64 size,
                              u8* target, i64 nbytes, Workspace& workspace) {
  const Stage& stage = request.stages[number];
  const Span wanted = number == 0 ? request.wanted : Span{0, nbytes};
  Chunk chunk;
  if (Fault fault = read_header(stage, source, 0, size, nbytes, wanted, chunk)) return fault;
  const bool leaves = number == 0 && chunk.shuffle && chunk.end_block <= request.most_left;
  Block* const left = leaves ? request.left : nullptr;
  return decode_blocks(chunk, stage.decoder, source, target, left, workspace);
}

static bool is_checksum(const Stage& stage) {
  return stage.kind == FLETCHER32 || stage.kind == CRC32C;
}

// Takes the checksum off.
static Fault check(const Stage& stage, const u8* data, i64& size) {
  if ((size -= CHECKSUM_BYTES) < 0) return CUT_SHORT;
  const u32 stored = little_endian(data + size);
  const bool matches = stage.kind == CRC32C ? stored == crc32c_value(data, size)
                                            : matches_fletcher32(data, size, stored);
  return matches ? SOUND : BAD_CHECKSUM;
}

// `data` is the stored chunk, and in the end the decoded one. At most one stage compresses.
static Fault undo(const Request& request, const u8*& data, i64 size, Workspace& workspace) {
  const bool leaves_shuffle = request.most_left && request.count && request.stages->kind == SHUFFLE;
  const i64 last = leaves_shuffle;
  for (i64 number = request.count - 1, turn = 0; number >= last; number--) {
    const Stage& stage = request.stages[number];
    if (!request.went_through(number)) continue;
    if (is_checksum(stage)) {
      if (Fault fault = check(stage, data, size)) return fault;
      continue;
    }
    i64 nbytes = stage.kind == SHUFFLE ? size : request.nbytes;
    for (i64 earlier = 0; earlier < number && stage.kind != SHUFFLE; earlier++)
      nbytes += CHECKSUM_BYTES * (is_checksum(request.stages[earlier]) && request.went_through(earlier));
    if (!nbytes) return CUT_SHORT;
    const bool is_final = number == last && nbytes == request.nbytes && request.target;
    u8* const target = is_final ? request.target : workspace.between_stages[turn ^= 1].of(nbytes);
    if (!target) return NO_MEMORY;
    if (stage.kind == SHUFFLE)
      unshuffle({0, size, stage.item_size, BY_BYTES}, const_cast<u8*>(data), nullptr, target);
    else if (Fault fault = undo_compression(request, number, data, size, target, nbytes, workspace))
      return fault;
    data = target, size = nbytes;
  }
  if (leaves_shuffle && request.went_through(0))
    *request.left = {0, size, request.stages->item_size, BY_BYTES};
  return size == request.nbytes ? SOUND : size < request.nbytes ? CUT_SHORT : WRONG_SIZE;
}
