// Undoes the shuffle of each block, from one array into the same place in another.
//
// A plane is the same byte of every item, and a group is eight items in a row.

#include "block.cuh"
#include "transpose.cuh"

constexpr u32 THREADS = 256;  // as in __init__.py
constexpr u32 GROUP = 8;

struct Planes {
  const u8* in;
  u32 items;
  Shuffle shuffle;

  __device__ static u64 gathered(const u8* at, u32 step) {
    u64 bytes = 0;
#pragma unroll
    for (u32 k = 0; k < GROUP; k++) bytes |= u64(at[k * step]) << 8 * k;
    return bytes;
  }

  // A group's bytes in each of `COUNT` planes. The choices stay outside the loops, so that all the
  // loads are on their way together.
  template <u32 COUNT> __device__ void read(u32 group, u32 first, u64 (&bytes)[COUNT]) const {
    const u8* plane = in + first * items;
    if (shuffle == BY_BITS) {
#pragma unroll
      for (u32 j = 0; j < COUNT; j++)
        bytes[j] = transposed(gathered(plane + j * items + group, items / GROUP));
    } else if ((u64(in) | items) % sizeof(u64) == 0) {
#pragma unroll
      for (u32 j = 0; j < COUNT; j++)
        bytes[j] = reinterpret_cast<const u64*>(plane + j * items)[group];
    } else {
#pragma unroll
      for (u32 j = 0; j < COUNT; j++) bytes[j] = gathered(plane + j * items + GROUP * group, 1);
    }
  }
};

template <class Word>
__device__ inline void copy_as(u8* out, const u8* in, u32 size, u32 first, u32 step) {
  const u32 words = size / sizeof(Word);
#pragma unroll 2
  for (u32 i = first; i < words; i += step)
    reinterpret_cast<Word*>(out)[i] = reinterpret_cast<const Word*>(in)[i];
#pragma unroll 1
  for (u32 i = words * sizeof(Word) + first; i < size; i += step) out[i] = in[i];
}

// This thread is number `first` of the `step` that share the copy.
__device__ inline void copy(u8* out, const u8* in, u32 size, u32 first, u32 step) {
  const u64 addresses = u64(out) | u64(in);
  if (addresses % sizeof(uint4) == 0) return copy_as<uint4>(out, in, size, first, step);
  if (addresses % sizeof(u32) == 0) return copy_as<u32>(out, in, size, first, step);
  if (addresses % sizeof(u16) == 0) return copy_as<u16>(out, in, size, first, step);
  copy_as<u8>(out, in, size, first, step);
}

// A thread puts a group together in its registers. The groups go out through a tile of shared
// memory, so that neighbouring threads write neighbouring words.
template <u32 ITEM_SIZE>
__device__ inline void unshuffle_tiles(const Planes& planes, u64* tile, u8* out) {
  const u32 groups = planes.items / GROUP;
  for (u32 first = blockIdx.y * THREADS; first < groups; first += gridDim.y * THREADS) {
    const u32 count = min(groups - first, THREADS);
    if (threadIdx.x < count) {
      u64 bytes[ITEM_SIZE], words[ITEM_SIZE] = {};
      planes.read(first + threadIdx.x, 0, bytes);
#pragma unroll
      for (u32 i = 0; i < GROUP * ITEM_SIZE; i++)
        words[i / 8] |= u64(u8(bytes[i % ITEM_SIZE] >> i / ITEM_SIZE * 8)) << i % 8 * 8;
#pragma unroll
      for (u32 i = 0; i < ITEM_SIZE; i++) tile[threadIdx.x * ITEM_SIZE + i] = words[i];
    }
    __syncthreads();
    copy(out + first * GROUP * ITEM_SIZE, reinterpret_cast<const u8*>(tile),
         count * GROUP * ITEM_SIZE, threadIdx.x, THREADS);
    __syncthreads();
  }
}

// The grid's x is the block's row in the table, and the thread blocks along y share it.
extern "C" __global__ void unshuffle(const u8* __restrict__ shuffled,
                                     const Block* __restrict__ blocks, u8* __restrict__ target) {
  __shared__ __align__(16) u64 tile[THREADS * 8];
  const Block block = blocks[blockIdx.x];
  const u8* in = shuffled + block.place;
  u8* out = target + block.place;
  const u32 first = blockIdx.y * THREADS + threadIdx.x, step = gridDim.y * THREADS;
  const u32 size = block.size, item_size = block.item_size;
  if (block.shuffle == UNSHUFFLED) return copy(out, in, size, first, step);

  const Planes planes = {in, size / item_size, block.shuffle};
  const u32 groups = planes.items / GROUP;
  switch (item_size) {
    case 1: unshuffle_tiles<1>(planes, tile, out); break;
    case 2: unshuffle_tiles<2>(planes, tile, out); break;
    case 4: unshuffle_tiles<4>(planes, tile, out); break;
    case 8: unshuffle_tiles<8>(planes, tile, out); break;
    default:
      // A thread makes one byte of each item in a group.
      for (u32 i = first; i < groups * item_size; i += step) {
        const u32 group = i / item_size, plane = i % item_size;
        u64 bytes[1];
        planes.read(group, plane, bytes);
#pragma unroll
        for (u32 k = 0; k < GROUP; k++)
          out[(GROUP * group + k) * item_size + plane] = u8(bytes[0] >> 8 * k);
      }
  }
  // Only the shuffle of bytes leaves items after the last group.
#pragma unroll 1
  for (u32 i = groups * GROUP * item_size + first; i < size; i += step) {
    const u32 item = i / item_size;
    out[i] = in[item < planes.items ? i % item_size * planes.items + item : i];
  }
}
