// Shuffles each block, from one array into the same place in another.
//
// A block is a matrix with a row for each item. It is transposed a tile at a time, through shared
// memory, so that neighbouring threads both read and write neighbouring bytes.

#include "block.cuh"
#include "transpose.cuh"

constexpr u32 TILE_BYTES = 8192;
constexpr u32 WIDEST_TILE = 32;  // in bytes of an item
constexpr u32 PADDING = 8;       // after each line of a tile, which moves the next to other banks

// Some bytes of each of some items. Line j has the j-th of those bytes, item by item.
struct Tile {
  u8* lines;
  u32 pitch;
  u32 first_item, items;
  u32 first_byte, width;

  __device__ void load(const u8* in, u32 item_size) const {
    in += first_item * item_size + first_byte;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < items * width; i += blockDim.x) {
      const u32 item = i / width, byte = i % width;
      lines[byte * pitch + item] = in[item * item_size + byte];
    }
  }

  __device__ void store_bytes(u8* out, u32 row_size) const {
    out += first_byte * row_size + first_item;
    for (u32 byte = 0; byte < width; byte++)
      for (u32 item = threadIdx.x; item < items; item += blockDim.x)
        out[byte * row_size + item] = lines[byte * pitch + item];
  }

  // A thread takes one byte of each item in a group of eight.
  __device__ void store_bits(u8* out, u32 row_size) const {
    out += 8 * first_byte * row_size + first_item / 8;
    const u32 groups = items / 8;
    for (u32 i = threadIdx.x; i < groups * width; i += blockDim.x) {
      const u32 byte = i / groups, group = i % groups;
      const u64 bits = transposed(reinterpret_cast<const u64*>(lines + byte * pitch)[group]);
#pragma unroll
      for (u32 k = 0; k < 8; k++) out[(8 * byte + k) * row_size + group] = u8(bits >> 8 * k);
    }
  }
};

// Every chunk has the same `count` blocks. The grid's x numbers those of all the chunks, and the
// thread blocks along y share one.
extern "C" __global__ void shuffle(const u8* __restrict__ source, i64 chunk_bytes,
                                   const Block* __restrict__ blocks, u32 count,
                                   u8* __restrict__ target) {
  __shared__ u64 lines[(TILE_BYTES + WIDEST_TILE * PADDING) / sizeof(u64)];
  const Block block = blocks[blockIdx.x % count];
  const i64 place = blockIdx.x / count * chunk_bytes + block.place;
  const u8* in = source + place;
  u8* out = target + place;
  const u32 size = block.size, item_size = block.item_size;
  const u32 items = block.shuffle == UNSHUFFLED ? 0 : size / item_size;

  const u32 width = min(item_size, WIDEST_TILE), height = TILE_BYTES / width / 8 * 8;
  const u32 across = (item_size + width - 1) / width, down = (items + height - 1) / height;
  for (u32 number = blockIdx.y; number < across * down; number += gridDim.y) {
    const u32 item = number / across * height, byte = number % across * width;
    const Tile tile = {reinterpret_cast<u8*>(lines), height + PADDING,
                       item, min(height, items - item),
                       byte, min(width, item_size - byte)};
    tile.load(in, item_size);
    __syncthreads();
    if (block.shuffle == BY_BYTES)
      tile.store_bytes(out, items);
    else
      tile.store_bits(out, items / 8);
    __syncthreads();
  }
  const u32 first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
  for (u32 i = items * item_size + first; i < size; i += step) out[i] = in[i];
}
