// The last step of LZ4 and of zstd: from sequences, each of some literals and a match, to bytes.
//
// Matches may copy from each other in long chains, so they are not copied one by one. A thread
// block makes a tile of the output at once, and works on its bytes. A byte that is a literal, or
// copies one from before the tile, is fetched. Any other becomes a link to an earlier byte of the
// tile. Each link then takes over what its target holds, which halves every chain, until none is
// left.

#include "lanes.cuh"

// Its places are in the output. The caller has checked that all of it is within bounds.
struct Sequence {
  u32 start;
  u32 match_at;
  u32 end;
  u32 literals_at;  // among the literals
  u32 offset;       // 0 makes a match of zeros
};

// It lies in shared memory, and all threads of the block call its functions together.
template <u32 THREADS> class Expander {
  // A warp has a span of the tile, and a lane has one byte in each row of that span.
  static constexpr u32 ROWS = 8, SPAN = ROWS * WARP, TILE = ROWS * THREADS;
  static constexpr u32 LINK = 256;  // a cell holds a byte, or this plus a place in the tile

  struct alignas(16) Recipe {
    u32 match_at;
    u32 to_literals;  // added to a place in the output
    u32 offset;
    u32 reciprocal;  // of the offset, in units of 2^-32
  };

  Recipe recipes[THREADS];
  u32 starts[THREADS];
  alignas(16) u32 marks[TILE / WARP];  // a bit for each byte of the tile where a sequence starts
  u16 cells[TILE];

 public:
  __device__ void prepare() {
    if (threadIdx.x < TILE / WARP) marks[threadIdx.x] = 0;
    __syncthreads();
  }

  // Writes the output from `start` to `end`, which the threads' sequences cover in their order. Any
  // that are empty come last. Other threads may read those bytes after the next barrier.
  //
  // `literals` must not come from a `__restrict__` pointer. One load serves it and `out`, and NVRTC
  // would send that through the read-only cache, which does not see what the kernel writes.
  __device__ void expand(const Sequence& own, u32 start, u32 end, const u8* literals, u8* out) {
    if (start == end) return;
    recipes[threadIdx.x] = {own.match_at, own.literals_at - own.start, own.offset,
                            ~0u / max(own.offset, 1u)};
    starts[threadIdx.x] = own.start;
    for (u32 tile = start; tile < end; tile += TILE) {
      const u32 mark = own.start - tile;
      if (mark < TILE && own.start < own.end) atomicOr(&marks[mark / WARP], 1u << mark % WARP);
      __syncthreads();

      const u32 first = threadIdx.x / WARP * SPAN + lane();
      const bool has_span = tile + first - lane() < end;
      u32 held[ROWS] = {};
      if (has_span) fetch(held, first, tile, end, literals, out);
      follow_links(held, first);
      if (!has_span) continue;
      u8* const to = out + (tile + first);
#pragma unroll
      for (u32 row = 0; row < ROWS; row++)
        if (int(row * WARP) < int(end - tile - first)) to[row * WARP] = held[row];
    }
  }

 private:
  // How many sequences start before `place`. The warp searches together.
  __device__ u32 count_before(u32 place) const {
    u32 count = 0;
    if (THREADS > WARP) {
      const bool is_past = lane() < THREADS / WARP - 1 && starts[WARP * lane() + WARP - 1] < place;
      count = WARP * __popc(__ballot_sync(ALL_LANES, is_past));
    }
    return count + __popc(__ballot_sync(ALL_LANES, starts[count + lane()] < place));
  }

  __device__ void fetch(u32 (&held)[ROWS], u32 first, u32 tile, u32 end, const u8* literals,
                        const u8* out) {
    u32* const span_marks = marks + first / WARP;
    u32 number = count_before(tile + first - lane()) - 1;
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
      const Recipe recipe = recipes[number + __popc(span_marks[row] << (WARP - 1 - lane()))];
      number += __popc(span_marks[row]);
      const u32 at = tile + first + row * WARP;
      const bool is_literal = at < recipe.match_at;
      // A match that overlaps itself repeats the bytes before it, so it skips whole periods.
      const u32 periods = __umulhi(at - recipe.match_at + 1, recipe.reciprocal) + 1;
      const u32 from = is_literal ? at + recipe.to_literals : at - periods * recipe.offset;
      held[row] = at < end && recipe.offset ? LINK + from - tile : 0;
      if (at < end && (is_literal || from < tile)) held[row] = (is_literal ? literals : out)[from];
    }
    __syncwarp();
    if (lane() < ROWS) span_marks[lane()] = 0;
  }

  __device__ void follow_links(u32 (&held)[ROWS], u32 first) {
    for (bool has_news = true;;) {
      u32 all = 0;
      if (has_news) {
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
          cells[first + row * WARP] = held[row];
          all |= held[row];
        }
      }
      has_news = all >= LINK;
      if (!__syncthreads_or(has_news)) return;
      if (has_news) {
#pragma unroll
        for (u32 row = 0; row < ROWS; row++)
          if (held[row] >= LINK) held[row] = cells[held[row] - LINK];
      }
      __syncthreads();
    }
  }
};
