// What the LZ4 kernels share.

#include "../common.cuh"

constexpr u32 MIN_MATCH = 4;
constexpr u32 LONG_LENGTH = 15;   // in a token: the length goes on in the bytes that follow
constexpr u32 STORED = 1u << 31;  // in a block's size word: the block is not compressed

// Where in the scratch memory a warp left its output.
struct Piece {
  i64 start;
  i64 size;
};

__device__ inline u32 first_lane(u32 mask) { return __ffs(mask) - 1; }
__device__ inline u32 last_lane(u32 mask) { return 31 - __clz(mask); }

// The four bytes at any address. A GPU loads only aligned words, so this touches up to three bytes
// on either side: the caller makes sure that they are in the same array.
__device__ inline u32 load_word(const u8* at) {
  const u32 skew = reinterpret_cast<unsigned long long>(at) & 3;
  const u32* words = reinterpret_cast<const u32*>(at - skew);
  return __funnelshift_r(words[0], words[skew != 0], 8 * skew);
}

// Sets to[i] = byte_at(i) for i = first, first + STRIDE, ... below count. No byte read may be one
// that the call writes: the loads go out in groups, so that a group waits for memory only once.
template <u32 STRIDE, u32 GROUP = 8, class Source>
__device__ inline void fill(u8* to, u32 first, u32 count, Source byte_at) {
  for (u32 i = first; i < count; i += GROUP * STRIDE) {
    u32 bytes[GROUP] = {};
#pragma unroll
    for (u32 k = 0; k < GROUP; k++)
      if (i + k * STRIDE < count) bytes[k] = byte_at(i + k * STRIDE);
#pragma unroll
    for (u32 k = 0; k < GROUP; k++)
      if (i + k * STRIDE < count) to[i + k * STRIDE] = bytes[k];
  }
}

__device__ inline void lane_copy(u8* to, const u8* from, u32 count) {
  fill<1>(to, 0, count, [=](u32 i) { return from[i]; });
}

__device__ inline void warp_copy(u8* to, const u8* from, u32 count) {
  const u32 lane = threadIdx.x;
  if (count > WARP)
    fill<WARP>(to, lane, count, [=](u32 i) { return from[i]; });
  else if (lane < count)
    to[lane] = from[lane];
}

__device__ inline u32 rotate_left(u32 x, u32 bits) { return x << bits | x >> (32 - bits); }

// xxHash32 with seed 0 of a block's data, which lies between its size word and its checksum, so
// load_word is safe. The hash is four serial chains: one lane runs each. Every lane gets the result.
__device__ inline u32 warp_xxhash32(const u8* data, u32 size) {
  constexpr u32 P1 = 2654435761u, P2 = 2246822519u, P3 = 3266489917u;
  constexpr u32 P4 = 668265263u, P5 = 374761393u;
  const u32 lane = threadIdx.x;
  u32 at = size & ~15u;
  u32 hash = P5;
  if (at) {
    u32 chain = lane == 0 ? P1 + P2 : lane == 1 ? P2 : lane == 2 ? 0 : 0u - P1;
    if (lane < 4) {
#pragma unroll 16
      for (u32 stripe = 0; stripe < size / 16; stripe++)
        chain = rotate_left(chain + load_word(data + 16 * stripe + 4 * lane) * P2, 13) * P1;
    }
    hash = rotate_left(__shfl_sync(ALL_LANES, chain, 0), 1);
    hash += rotate_left(__shfl_sync(ALL_LANES, chain, 1), 7);
    hash += rotate_left(__shfl_sync(ALL_LANES, chain, 2), 12);
    hash += rotate_left(__shfl_sync(ALL_LANES, chain, 3), 18);
  }
  hash += size;
  for (; at + 4 <= size; at += 4) hash = rotate_left(hash + load_word(data + at) * P3, 17) * P4;
  for (; at < size; at++) hash = rotate_left(hash + data[at] * P5, 11) * P1;
  hash = (hash ^ hash >> 15) * P2;
  hash = (hash ^ hash >> 13) * P3;
  return hash ^ hash >> 16;
}
