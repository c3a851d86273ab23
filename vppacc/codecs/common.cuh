// What the kernels of every codec share.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// As in codec.py.
constexpr i64 UNCOMPRESSED = 1ll << 62;
constexpr i64 BAD_BLOCK = -1;
constexpr i64 BAD_ROW = -2;
constexpr i64 FOR_HOST = -3;
constexpr i64 LARGEST_ROOM = 0x7fffffff;

// A row of a table of streams.
struct Row {
  i64 start;
  i64 flagged_size;
  i64 place;
  i64 room;

  __device__ i64 size() const { return flagged_size & ~UNCOMPRESSED; }
  __device__ bool is_compressed() const { return !(flagged_size & UNCOMPRESSED); }
  __device__ bool lies_within(i64 source_size, i64 target_size) const {
    return (start | flagged_size | place | room) >= 0 && (size() | room) <= LARGEST_ROOM &&
           size() <= source_size - start && room <= target_size - place;
  }
};
