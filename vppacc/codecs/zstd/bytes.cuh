// Reading a stream that may hold anything. Nothing here looks outside the bytes that it is given.

#include "../lanes.cuh"

__device__ inline u32 highest_bit(u32 value) { return 31 - __clz(value); }
__device__ inline u32 low_bits(u32 value, u32 count) { return value & ~(~0u << count); }

// Some of a stream's bytes.
struct Range {
  u32 start;
  u32 size;

  // What is left after so many, which it must have.
  __device__ Range after(u32 count) const { return {start + count, size - count}; }
};

struct Bytes {
  const u8* data;
  u32 size;

  __device__ Bytes in(Range range) const { return {data + range.start, range.size}; }
  __device__ Bytes after(u32 count) const { return {data + count, size - count}; }

  // There are zeros on both sides.
  __device__ u32 operator[](int place) const { return u32(place) < size ? data[place] : 0; }

  // A little-endian number of up to four bytes.
  __device__ u32 number(int place, int width = 4) const {
    u32 value = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) value |= i < width ? (*this)[place + i] << 8 * i : 0;
    return value;
  }

  // Huffman's and FSE's bits are read from the end, where a set bit marks their start. This counts
  // those below the mark. It is negative if there is none.
  __device__ int bits_below_mark() const {
    const u32 last = (*this)[size - 1];
    return last ? int(8 * (size - 1) + highest_bit(last)) : -1;
  }
};

// Part of some bytes, in shared memory. A serial loop over it needs no checks and never waits for
// the device's memory.
template <u32 BYTES> struct Window {
  u32 words[BYTES / 4 + 2];

  // The warp brings in the bytes that hold the last of the first `count` bits. It returns where
  // those bits now end. The caller sees to the barriers.
  __device__ u32 show(Bytes bytes, int count) {
    const int first = (count + 7 >> 3) - BYTES, own = first + 4 * lane();
#pragma unroll
    for (int i = 0; i < BYTES / 4; i += WARP) words[i + lane()] = bytes.number(own + 4 * i);
    return count - 8 * first;
  }

  // The 32 bits from this one upwards.
  __device__ u32 bits_from(u32 place) const {
    return __funnelshift_r(words[place / 32], words[place / 32 + 1], place);
  }

  // Reads downwards, at most 31 bits.
  __device__ u32 take(u32& place, u32 count) const {
    place -= count;
    return low_bits(bits_from(place), count);
  }
};
