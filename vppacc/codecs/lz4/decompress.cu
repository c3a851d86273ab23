// LZ4 decompression: one warp decodes one bare block, of any size.
//
// Only the way from token to token is serial. The warp follows it for 32 sequences and leaves one
// with each lane, which reads and checks it. No length or offset is used before that, so any bytes
// at all are safe to decode.
//
// A block that breaks the format's rules gets the verdict that liblz4 gives it, since that library
// decodes on the `cpu` device and in the lz4 tool.

#include "../expand.cuh"
#include "warp.cuh"

// For each byte in a window of the input: if a token is there, how far it is to the next. The lanes
// work that out together, so that a step of the walk is one load from shared memory. It is 0 where
// the sequence is long, or no other follows it in the window.
class Hops {
  static constexpr u32 WINDOW = 1024, USUAL_WALK = 192;
  static constexpr u32 LONGEST_HOP = 255;

  u8 bytes[WINDOW + 2 * LONGEST_HOP];  // what lies beyond the window changes no hop
  u8 hops[WINDOW];

  __device__ u32 hop_from(u32 place, u32 size) const {
    const u32 token = bytes[place], more = bytes[place + 1];
    const u32 plain = 3 + (token >> 4) + (token >> 4 == LONG_LENGTH ? 1 + more : 0);
    const bool has_long_match = (token & 15) == LONG_LENGTH;
    const bool has_longer_match = has_long_match & bytes[place + plain] == 255;
    const u32 hop = plain + has_long_match;
    return has_longer_match | hop > LONGEST_HOP | place + hop >= size ? 0 : hop;
  }

  __device__ void show(const u8* in, u32 size) {
    fill<WARP, WINDOW / WARP>(bytes, lane(), size, [=](u32 i) { return in[i]; });
    __syncwarp();
    fill<WARP>(hops, lane(), size, [=](u32 i) { return hop_from(i, size); });
    __syncwarp();
  }

 public:
  // The place of this lane's token, counting from the one at `read`. Where the way ends, the later
  // lanes repeat the last. The window ends at `shown`, which starts at 0.
  __device__ u32 walk(const u8* in, u32 size, u32 read, u32& shown) {
    if (read + USUAL_WALK > shown && shown < size) {
      shown = read + WINDOW;
      show(in + read, min(size - read, +WINDOW));
    }
    u32 place = read + WINDOW - shown;
#pragma unroll
    for (u32 step = 1; step < WARP; step++)
      if (step <= lane()) place += hops[place];
    return place + shown - WINDOW;
  }
};

// Reads one sequence.
struct Cursor {
  const u8* in;
  u32 size;
  u32 room;
  u32 read;

  u32 literals_at = 0, literal_count = 0, offset = 0, match_length = 0;

  // Completes a length from a token. It gives up on one that outgrows the room, and so before the
  // length could overflow.
  __device__ bool finish_length(u32& length) {
    if (length < LONG_LENGTH) return true;
    while (read < size && length <= room) {
      const u32 more = in[read++];
      length += more;
      if (more < 255) return true;
    }
    return false;
  }

  // False if it does not fit the input.
  __device__ bool next() {
    const u32 token = in[read++];
    literal_count = token >> 4;
    if (!finish_length(literal_count) || literal_count > size - read) return false;
    literals_at = read;
    read += literal_count;
    if (read == size) return true;  // the last sequence has no match

    if (size - read <= 2) return false;
    offset = in[read] | in[read + 1] << 8;
    read += 2;
    match_length = token & 15;
    if (!finish_length(match_length)) return false;
    match_length += MIN_MATCH;
    return read < size;
  }
};

// The format keeps matches away from a block's end. liblz4 enforces that by the input and the room
// that are left, and leaves out some checks where a short sequence takes its shortcut.
__device__ inline bool is_too_near_the_end(const Cursor& own, u32 room_left) {
  constexpr u32 LONG_MATCH = LONG_LENGTH + MIN_MATCH;
  const u32 input_left = own.size - own.literals_at - own.literal_count;
  const bool takes_shortcut = own.literal_count < LONG_LENGTH &&
                              own.literal_count + input_left >= 17 &&
                              own.literal_count + room_left >= 32;
  if (!takes_shortcut && (input_left < 8 || room_left < 12)) return true;
  if (own.match_length >= LONG_MATCH) {
    const u32 length_bytes = (own.match_length - LONG_MATCH) / 255 + 1;
    if (input_left < 2 + length_bytes + 4) return true;
  } else if (takes_shortcut && own.offset >= 8) {
    return false;
  }
  return room_left - own.match_length < 5;
}

// Returns the size of the output, or BAD_BLOCK.
__device__ inline i64 decode(const u8* in, u32 size, u8* out, u32 room) {
  __shared__ Hops hops;
  __shared__ Expander<WARP> expander;
  if (size == 0 || (room == 0 && in[0] != 0)) return BAD_BLOCK;
  expander.prepare();
  u32 written = 0;
  for (u32 read = 0, shown = 0; read < size;) {
    Cursor own = {in, size, room, hops.walk(in, size, read, shown)};
    const bool has_one = __shfl_up_sync(ALL_LANES, own.read, 1) != own.read || lane() == 0;
    bool is_sound = !has_one || own.next();

    // Only the last sequence can be long, so no sum overflows before one that is refused.
    const u32 length = own.literal_count + own.match_length;
    const u32 end = written + running_sum(length), start = end - length;
    const u32 match_at = start + own.literal_count;
    is_sound &= start <= room && own.literal_count <= room - start &&
                own.match_length <= room - match_at;
    if (own.match_length)
      is_sound &= own.offset <= match_at && !is_too_near_the_end(own, room - match_at);
    if (!__all_sync(ALL_LANES, is_sound)) return BAD_BLOCK;

    const u32 last = last_lane(__ballot_sync(ALL_LANES, has_one)), before = written;
    read = __shfl_sync(ALL_LANES, own.read, last);
    written = __shfl_sync(ALL_LANES, end, last);
    expander.expand({start, match_at, end, own.literals_at, own.offset}, before, written, in, out);
  }
  return written;
}

// Each thread block, which is one warp, decodes the block of one row.
extern "C" __global__ void __launch_bounds__(WARP)
lz4_decompress(const u8* source, i64 source_size, const Row* __restrict__ rows,
               u8* target, i64 target_size, i64* statuses) {
  const Row row = rows[blockIdx.x];
  i64 status = row.size();
  if (!row.lies_within(source_size, target_size))
    status = BAD_ROW;
  else if (row.is_compressed())
    status = decode(source + row.start, row.size(), target + row.place, row.room);
  else if (row.size() > row.room)
    status = BAD_BLOCK;
  else
    warp_copy(target + row.place, source + row.start, row.size());
  if (threadIdx.x == 0) statuses[blockIdx.x] = status;
}
