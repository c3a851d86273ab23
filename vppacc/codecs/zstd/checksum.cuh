// XXH64 with seed 0, whose low half is the checksum of a frame's content.

#include "../common.cuh"

// It lies in shared memory, and all threads of the block call it together.
//
// The hash is four serial chains, each over one word of every stripe. Four threads run them, and
// all fetch the words and do the half of each step that needs no chain.
template <u32 THREADS> class Hasher {
  static constexpr u64 P1 = 0x9e3779b185ebca87, P2 = 0xc2b2ae3d27d4eb4f, P3 = 0x165667b19e3779f9;
  static constexpr u64 P4 = 0x85ebca77c2b2ae63, P5 = 0x27d4eb2f165667c5;
  static constexpr u32 CHAINS = 4, STRIPE = 8 * CHAINS;

  u64 products[THREADS];

  __device__ static u64 rotated(u64 x, u32 bits) { return x << bits | x >> (64 - bits); }
  __device__ static u64 step(u64 chain, u64 product) { return rotated(chain + product, 31) * P1; }

  template <u32 WIDTH> __device__ static u64 number_at(const u8* at) {
    u64 value = 0;
#pragma unroll
    for (u32 i = 0; i < WIDTH; i++) value |= u64(at[i]) << 8 * i;
    return value;
  }

 public:
  // Only the first thread's result counts. The data may just have been written by any of them.
  __device__ u32 checksum(const u8* data, u32 size) {
    const u32 own = threadIdx.x, words = size / STRIPE * CHAINS;
    u64 chain = own == 0 ? P1 + P2 : own == 1 ? P2 : own == 2 ? 0 : 0 - P1;
    __syncthreads();
    for (u32 first = 0; first < words; first += THREADS) {
      if (first + own < words) products[own] = number_at<8>(data + 8 * (first + own)) * P2;
      __syncthreads();
      if (own < CHAINS) {
        const u32 count = min(words - first, THREADS);
#pragma unroll 8
        for (u32 i = own; i < count; i += CHAINS) chain = step(chain, products[i]);
      }
      __syncthreads();
    }
    if (own >= WARP) return 0;

    const auto chain_of = [=](u32 i) { return __shfl_sync(ALL_LANES, chain, i); };
    u64 hash = P5;
    if (words) {
      hash = rotated(chain_of(0), 1) + rotated(chain_of(1), 7) + rotated(chain_of(2), 12) +
             rotated(chain_of(3), 18);
      for (u32 i = 0; i < CHAINS; i++) hash = (hash ^ step(0, chain_of(i) * P2)) * P1 + P4;
    }
    hash += size;
    u32 at = 8 * words;
    for (; at + 8 <= size; at += 8)
      hash = rotated(hash ^ step(0, number_at<8>(data + at) * P2), 27) * P1 + P4;
    for (; at + 4 <= size; at += 4)
      hash = rotated(hash ^ number_at<4>(data + at) * P1, 23) * P2 + P3;
    for (; at < size; at++) hash = rotated(hash ^ data[at] * P5, 11) * P1;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
  }
};
