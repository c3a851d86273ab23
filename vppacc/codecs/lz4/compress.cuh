// LZ4 compression: one warp turns up to 64 KiB into one bare block.
//
// The warp looks at a window of 32 positions at once. Each lane finds and measures a match for its
// own position, and the warp picks among these from left to right. The picked matches are
// collected, one to a lane, and the lanes then write them side by side. The output depends on the
// input's bytes alone.
//
// The hash table has half the entries of liblz4's, so that more warps fit on a multiprocessor. If
// every position were entered, the table would forget a field of a database row before that field
// came again. So every position is looked up, but only some are entered. A match may then be
// noticed some bytes late, which is why it is extended backwards before it is written.

#include "../lanes.cuh"
#include "warp.cuh"

constexpr u32 BLOCK_BYTES = 1 << 16;
constexpr u32 TABLE_ENTRIES = 4032;  // with the window's findings, 8 KiB of shared memory
constexpr u32 RESIDENT_WARPS = 25;   // what that lets an H100 hold; registers must not lower it
constexpr u32 LANE_MATCH = 20;       // a lane measures a match this far; the warp measures the rest
constexpr u32 LANE_LITERALS = 8;     // a lane copies up to this many literals; the warp copies more
constexpr u32 LOOK_BACK = 32;        // a match is extended backwards by at most this many bytes
constexpr u32 FIRST_MATCH = 3;       // no word is read before this, so that loads stay in the block
constexpr u32 LAST_MATCH = 12;       // the format: no match starts closer than this to the end
constexpr u32 LAST_LITERALS = 7;     // the format asks for five; WordReader needs two more

// What a lane found at its position in the window. A length of 0 means no match.
struct alignas(4) Finding {
  u16 length, offset;
};

// The bytes from `start` up to `end` repeat those that lie `offset` before them.
struct Match {
  u32 start, end, offset;
};

// Reads consecutive words from any address, at one aligned load for each. It touches up to three
// bytes before those that it returns, and up to four after them.
class WordReader {
 public:
  __device__ explicit WordReader(const u8* at) {
    const u32 skew = reinterpret_cast<unsigned long long>(at) & 3;
    words = reinterpret_cast<const u32*>(at - skew);
    shift = 8 * skew;
    loaded = *words;
  }

  __device__ u32 next() {
    const u32 low = loaded;
    loaded = *++words;
    return __funnelshift_r(low, loaded, shift);
  }

 private:
  const u32* words;
  u32 shift, loaded;
};

// How many of the first bytes, or of the last bytes, two words share, given their exclusive or.
__device__ inline u32 same_first_bytes(u32 difference) {
  return difference ? (__ffs(difference) - 1) / 8 : 4;
}
__device__ inline u32 same_last_bytes(u32 difference) { return __clz(difference) / 8; }

// The length of a match whose first word has been read, up to LANE_MATCH and up to `most`.
__device__ inline u32 lane_match_length(WordReader here, WordReader there, u32 most) {
  u32 length = 0, difference = 0;
#pragma unroll
  for (u32 at = MIN_MATCH; at < LANE_MATCH; at += 4) {
    if (difference || at >= most) break;
    difference = here.next() ^ there.next();
    length = at;
  }
  return min(length + same_first_bytes(difference), most);
}

// Where a match ends once it has been extended forwards, which is at `limit` or before.
__device__ inline u32 warp_match_end(const u8* in, Match match, u32 limit) {
  for (u32 at = match.end + 4 * threadIdx.x;; at += 4 * WARP) {
    const u32 difference =
        at < limit ? WordReader(in + at).next() ^ WordReader(in + at - match.offset).next() : ~0u;
    if (const u32 ended = __ballot_sync(ALL_LANES, difference != 0)) {
      const u32 end = at + same_first_bytes(difference);
      return min(__shfl_sync(ALL_LANES, end, first_lane(ended)), limit);
    }
  }
}

// Where a match starts once it has been extended backwards, which is at `limit` or after.
__device__ inline u32 lane_match_start(const u8* in, Match match, u32 limit) {
  u32 start = match.start, difference = 0;
#pragma unroll 1
  for (u32 back = 0; back < LOOK_BACK && !difference; back += 4) {
    if (start <= limit || start - match.offset < FIRST_MATCH + 4) break;
    difference = load_word(in + start - 4) ^ load_word(in + start - 4 - match.offset);
    start -= same_last_bytes(difference);
  }
  return max(start, limit);
}

// The bytes that a length takes outside its token.
__device__ inline u32 long_length_size(u32 length) { return (length + 255 - LONG_LENGTH) / 255; }

// One lane writes the part of a length that its token cannot hold.
__device__ inline void put_long_length(u8* out, u32 length) {
  if (length < LONG_LENGTH) return;
#pragma unroll 1
  for (length -= LONG_LENGTH; length >= 255; length -= 255) *out++ = 255;
  *out = length;
}

// One lane writes what comes before a sequence's literals.
__device__ inline void put_token(u8* out, u32 literal_count, u32 match_code) {
  *out = min(literal_count, LONG_LENGTH) << 4 | min(match_code, LONG_LENGTH);
  put_long_length(out + 1, literal_count);
}

// Turns a block's matches into sequences: each match with the literals before it. The whole warp
// calls every method, with the same arguments.
class SequenceWriter {
 public:
  __device__ SequenceWriter(const u8* in, u8* out) : in(in), out(out) {}

  // Where the last match ends.
  __device__ u32 reached() const { return last_end; }

  // Makes sure that there are enough free lanes for all the matches of the next window.
  __device__ void make_room() {
    if (waiting + WARP / MIN_MATCH > WARP) write_waiting();
  }

  __device__ void add(Match match) {
    if (threadIdx.x == waiting) own = match;
    waiting++;
    last_end = match.end;
  }

  // Writes the rest of a block of `size` bytes, and returns the size of the output.
  __device__ u32 finish(u32 size) {
    write_waiting();
    const u32 literal_count = size - anchor;
    if (threadIdx.x == 0) put_token(out + written, literal_count, 0);
    written += 1 + long_length_size(literal_count);
    warp_copy(out + written, in + anchor, literal_count);
    return written + literal_count;
  }

 private:
  __device__ void write_waiting() {
    const bool has_match = threadIdx.x < waiting;
    const u32 previous_end = __shfl_up_sync(ALL_LANES, own.end, 1);
    const u32 from = threadIdx.x ? previous_end : anchor;
    const u32 literal_count = has_match ? lane_match_start(in, own, from) - from : 0;
    const u32 match_code = own.end - (from + literal_count) - MIN_MATCH;

    const u32 head_size = 1 + long_length_size(literal_count);
    const u32 size = has_match ? head_size + literal_count + 2 + long_length_size(match_code) : 0;
    const u32 end = written + running_sum(size);
    const u32 to = end - size + head_size;
    if (has_match) {
      put_token(out + to - head_size, literal_count, match_code);
      u8* tail = out + to + literal_count;
      tail[0] = own.offset;
      tail[1] = own.offset >> 8;
      put_long_length(tail + 2, match_code);
    }
    copy_literals(to, from, literal_count);
    written = __shfl_sync(ALL_LANES, end, WARP - 1);
    anchor = last_end;
    waiting = 0;
  }

  // Here each lane has its own arguments. A long run would keep the other lanes idle, so they help.
  __device__ void copy_literals(u32 to, u32 from, u32 count) {
    if (count <= LANE_LITERALS) lane_copy(out + to, in + from, count);
    for (u32 left = __ballot_sync(ALL_LANES, count > LANE_LITERALS); left; left &= left - 1) {
      const u32 owner = first_lane(left);
      const u32 run = __shfl_sync(ALL_LANES, from << 16 | count, owner);
      warp_copy(out + __shfl_sync(ALL_LANES, to, owner), in + (run >> 16), run & 0xffff);
    }
  }

  const u8* const in;
  u8* const out;
  Match own = {};    // this lane's match, in the first `waiting` lanes
  u32 waiting = 0;   // how many matches have been added and not yet written
  u32 last_end = 0;  // of the matches that have been added
  u32 anchor = 0;    // the input before this has been written
  u32 written = 0;   // the size of the output so far
};

// Picks matches that do not overlap among a window's findings, and adds them to `sequences`.
// Returns whether this lane's position lies inside one of them, past its first byte. A match of the
// least length does not count, since it is often chance and its bytes are as new as literals.
__device__ inline bool pick_matches(const u8* in, u32 window, const Finding* findings, u32 limit,
                                    SequenceWriter& sequences) {
  const u32 lane = threadIdx.x;
  // A match gives way to one that starts a byte or two later, and is longer by at least as much.
  const u32 length = findings[lane].length;
  const bool gives_way = findings[min(lane + 1, WARP - 1)].length >= length + 1 ||
                         findings[min(lane + 2, WARP - 1)].length >= length + 2;
  u32 covered_to = 0;
  for (u32 left = __ballot_sync(ALL_LANES, length && !gives_way); left;) {
    const u32 picked = first_lane(left);
    const Finding finding = findings[picked];
    Match match = {window + picked, window + picked + finding.length, finding.offset};
    if (finding.length == LANE_MATCH) match.end = warp_match_end(in, match, limit);
    sequences.add(match);
    if (lane > picked && finding.length > MIN_MATCH) covered_to = match.end;
    left &= __funnelshift_lc(0, ALL_LANES, match.end - window);  // unlike <<, it can shift by 32
  }
  return window + lane < covered_to;
}

// True for 41% of positions. With more, database rows come out larger, and with fewer, images and
// digits do. The share is irrational, so the gaps of two and three bytes follow no period. A period
// could fall in step with records of a fixed size, and miss the same field in every one.
__device__ inline bool is_sampled(u32 position) {
  constexpr u32 SHARE = 0x6a09e667;  // the square root of two less one, times 2^32
  return position * SHARE < SHARE;
}

// The table's entry for a position, from its first four or five bytes. `rest` follows `word`.
template <u32 HASHED_BYTES> __device__ inline u32 hash_of(u32 word, WordReader rest) {
  const u32 fifth_byte = HASHED_BYTES == 5 ? rest.next() & 0xff : 0;
  return __umulhi(word * 2654435761u + fifth_byte * 2246822519u, TABLE_ENTRIES);
}

// Returns the size of the output, which is at most size + size / 255 + 16.
template <u32 HASHED_BYTES> __device__ inline u32 encode(const u8* in, u32 size, u8* out) {
  __shared__ u16 table[TABLE_ENTRIES];
  __shared__ Finding findings[WARP];
  const u32 lane = threadIdx.x;
  for (u32 i = lane; i < TABLE_ENTRIES; i += WARP) table[i] = FIRST_MATCH;

  SequenceWriter sequences(in, out);
  const u32 match_limit = size - LAST_LITERALS;
  for (u32 window = FIRST_MATCH; window + LAST_MATCH <= size;) {
    __syncwarp();
    // Lanes past the last position repeat it. They become their own candidates, and find nothing.
    const u32 position = min(window + lane, size - LAST_MATCH);
    WordReader here(in + position);
    const u32 word = here.next();
    const u32 hash = hash_of<HASHED_BYTES>(word, here);

    // Twins are lanes with the same hash. Only the first of them reads or writes the table's entry,
    // so no two lanes race for one. Each of the others tries the twin before it.
    const u32 earlier_twins = __match_any_sync(ALL_LANES, hash) & ((1u << lane) - 1);
    const u32 candidate =
        earlier_twins ? min(window + last_lane(earlier_twins), position) : table[hash];
    WordReader there(in + candidate);
    const bool found = there.next() == word && candidate < position;
    const u32 length = found ? lane_match_length(here, there, match_limit - position) : 0;
    findings[lane] = {u16(length), u16(position - candidate)};
    __syncwarp();

    const bool covered = pick_matches(in, window, findings, match_limit, sequences);
    sequences.make_room();
    // What a match covers has come before, and needs no second entry. A lane that found a match
    // replaces only an older place of the same bytes, which costs the table nothing.
    if (!earlier_twins && !covered && (found || is_sampled(position))) table[hash] = position;
    window = max(window + WARP, sequences.reached());
  }
  return sequences.finish(size);
}
