// LZ4 compression: one warp turns 64 KiB into one block of a frame.
//
// The warp looks at a window of 32 positions at once. Each lane finds and measures a match for its
// own position, so the window waits for memory once, however many sequences it holds. Then the warp
// picks among the matches from left to right. The output depends on the input's bytes alone.

constexpr u32 BLOCK_BYTES = 1 << 16;
constexpr u32 HASH_BITS = 12;     // 8 KiB of shared memory: about 25 warps fit on a multiprocessor
constexpr u32 LANE_MATCH = 20;    // a lane measures a match this far; the warp measures the rest
constexpr u32 FIRST_MATCH = 3;    // nothing before this is looked at, for load_word's sake
constexpr u32 LAST_MATCH = 12;    // the format: no match starts closer than this to the end
constexpr u32 LAST_LITERALS = 6;  // the format asks for five; load_word needs one more

// How many of the bytes at `a` and at `b` agree, up to four and up to `most`.
__device__ inline u32 agreeing_bytes(const u8* a, const u8* b, int most) {
  if (most <= 0) return 0;
  const u32 difference = load_word(a) ^ load_word(b);
  const u32 count = difference ? (__ffs(difference) - 1) / 8 : 4;
  return count < u32(most) ? count : most;
}

__device__ inline u32 lane_match_length(const u8* a, const u8* b, int most) {
  u32 length = 0, step;
  do {
    step = agreeing_bytes(a + length, b + length, most - length);
    length += step;
  } while (step == 4 && length < LANE_MATCH);
  return length;
}

__device__ inline u32 warp_match_length(const u8* a, const u8* b, int most) {
  for (u32 at = 4 * threadIdx.x;; at += 4 * WARP) {
    const u32 step = agreeing_bytes(a + at, b + at, most - at);
    const u32 ended = __ballot_sync(ALL_LANES, step < 4);
    if (ended) return __shfl_sync(ALL_LANES, at + step, first_lane(ended));
  }
}

// Of five bytes, not four: a small table is better spent on longer matches.
__device__ inline u32 hash_of(const u8* at) {
  return (load_word(at) * 2654435761u + at[4] * 2246822519u) >> (32 - HASH_BITS);
}

// Enters the window's positions into the table, and returns the last position before this lane's
// that had the same hash.
__device__ inline u32 exchange_candidate(u16* table, const u8* in, u32 position, bool active) {
  const u32 lane = threadIdx.x;
  const u32 hash = active ? hash_of(in + position) : ~0u;
  const u32 twins = __match_any_sync(ALL_LANES, hash);
  const u32 earlier_twins = twins & ((1u << lane) - 1);
  u32 candidate = position;
  if (active) candidate = earlier_twins ? position - lane + last_lane(earlier_twins) : table[hash];
  __syncwarp();
  // One writer for each entry: which of several would win is up to the hardware.
  if (active && lane == last_lane(twins)) table[hash] = position;
  __syncwarp();
  return candidate;
}

// Writes the part of a length that its token cannot hold.
__device__ inline u8* put_long_length(u8* out, u32 length) {
  if (length < LONG_LENGTH) return out;
  const u32 full = (length - LONG_LENGTH) / 255;
  for (u32 i = threadIdx.x; i <= full; i += WARP)
    out[i] = i < full ? 255 : (length - LONG_LENGTH) % 255;
  return out + full + 1;
}

// Writes a token and its literals.
__device__ inline u8* put_literals(u8* out, const u8* literals, u32 count, u32 match_code) {
  if (threadIdx.x == 0)
    *out = (count < LONG_LENGTH ? count : LONG_LENGTH) << 4 |
           (match_code < LONG_LENGTH ? match_code : LONG_LENGTH);
  out = put_long_length(out + 1, count);
  warp_copy(out, literals, count);
  return out + count;
}

__device__ inline u8* put_little_endian(u8* out, u32 value, u32 bytes) {
  if (threadIdx.x < bytes) out[threadIdx.x] = value >> 8 * threadIdx.x;
  return out + bytes;
}

// Returns the end of the output, which takes at most size + size / 255 + 16 bytes.
__device__ inline u8* encode(const u8* in, u32 size, u8* out, u16* table) {
  const u32 lane = threadIdx.x;
  for (u32 i = lane; i < 1 << HASH_BITS; i += WARP) table[i] = FIRST_MATCH;
  __syncwarp();

  const int match_end = int(size) - int(LAST_LITERALS);
  u32 anchor = 0;  // everything before it has been written
  for (u32 window = FIRST_MATCH; window + LAST_MATCH <= size;) {
    const u32 position = window + lane;
    const u32 candidate = exchange_candidate(table, in, position, position + LAST_MATCH <= size);
    u32 found = 0;
    if (candidate < position)
      found = lane_match_length(in + position, in + candidate, match_end - position);

    // A match gives way to a longer one that starts a byte later.
    const u32 next_found = __shfl_down_sync(ALL_LANES, found, 1);
    u32 matches = __ballot_sync(ALL_LANES, found >= MIN_MATCH && next_found <= found + 1);
    while (matches) {
      const u32 chosen = first_lane(matches);
      const u32 start = window + chosen;
      const u32 match = __shfl_sync(ALL_LANES, (position - candidate) << 16 | found, chosen);
      const u32 offset = match >> 16;
      u32 end = start + (match & 0xffff);
      if (end - start == LANE_MATCH)
        end += warp_match_length(in + end, in + end - offset, match_end - end);

      out = put_literals(out, in + anchor, start - anchor, end - start - MIN_MATCH);
      out = put_little_endian(out, offset, 2);
      out = put_long_length(out, end - start - MIN_MATCH);
      anchor = end;
      matches = end - window < WARP ? matches & ALL_LANES << (end - window) : 0;
    }
    window = anchor > window + WARP ? anchor : window + WARP;
  }
  return put_literals(out, in + anchor, size - anchor, 0);
}

// Block i of `source` becomes a size word, data and a checksum in slot i of `scratch`.
extern "C" __global__ void __launch_bounds__(WARP)
lz4_compress(const u8* __restrict__ source, i64 source_size, u8* scratch, i64 slot_size,
             Piece* pieces) {
  __shared__ u16 table[1 << HASH_BITS];
  const i64 block = blockIdx.x;
  const i64 left = source_size - block * BLOCK_BYTES;
  const u32 size = left < BLOCK_BYTES ? left : BLOCK_BYTES;
  const u8* in = source + block * BLOCK_BYTES;
  u8* slot = scratch + block * slot_size;
  u8* data = slot + 4;

  u32 data_size = encode(in, size, data, table) - data;
  __syncwarp();
  const bool stored = data_size >= size;
  if (stored) {
    data_size = size;
    warp_copy(data, in, size);
    __syncwarp();
  }
  const u32 checksum = warp_xxhash32(data, data_size);
  __syncwarp();
  put_little_endian(slot, stored ? data_size | STORED : data_size, 4);
  put_little_endian(data + data_size, checksum, 4);
  if (threadIdx.x == 0) pieces[block] = {block * slot_size, data_size + 8};
}
