// Walks the frames of each stream, checks all their headers, and describes each block.

#include "block.cuh"

constexpr u32 MAGIC = 0xfd2fb528, SKIPPABLE_MAGIC = 0x184d2a50;
constexpr i64 SOUND = 0;

// Takes bytes from the front of a range. One that it lacks spoils it for good.
struct Reader {
  Bytes stream;
  Range rest;
  bool is_cut_short = false;

  __device__ u32 peek(u32 width) const { return stream.in(rest).number(0, width); }

  __device__ Range take(u32 size) {
    is_cut_short |= size > rest.size;
    const Range taken = {rest.start, min(size, rest.size)};
    rest = rest.after(taken.size);
    return taken;
  }

  __device__ u32 number(u32 width) { return stream.in(take(width)).number(0); }
};

__device__ inline i64 read_frame_header(Reader& reader, u32 room, Block& block) {
  const u32 flags = reader.number(1), size_flag = flags >> 6, dictionary_flag = flags & 3;
  const bool is_one_segment = flags & 32, is_reserved = flags & 8;
  const u32 window = is_one_segment ? 0 : reader.number(1), window_log = 10 + (window >> 3);
  const u32 dictionary = reader.number(1 << dictionary_flag >> 1);
  const u32 width = size_flag ? 1 << size_flag : is_one_segment;
  u64 size = reader.number(min(width, 4u)) + (width == 2 ? 256 : 0);
  if (width == 8) size |= u64(reader.number(4)) << 32;
  if (reader.is_cut_short || is_reserved || window_log > 31 || size > room) return BAD_BLOCK;

  const u64 window_size = is_one_segment ? size : u64(8 + (window & 7)) << (window_log - 3);
  block = {block.row};  // A frame inherits no tree and no table.
  block.largest = min(window_size, u64(LARGEST_BLOCK));
  block.starts_frame = true;
  block.has_checksum = flags & 4;
  block.frame_size = width ? size : UNSTATED;
  return dictionary ? FOR_HOST : SOUND;
}

__device__ inline bool read_literals_header(Reader& reader, Block& block) {
  const u32 first = reader.peek(1), format = first >> 2 & 3;
  block.literal_kind = Literals(first & 3);
  if (block.literal_kind == RAW || block.literal_kind == RUN) {
    block.literal_count = format & 1 ? reader.number(2 + format / 2) >> 4 : reader.number(1) >> 3;
    block.literals = reader.take(block.literal_kind == RAW ? block.literal_count : 1);
    return true;
  }
  const u32 width = max(format, 1u) + 2, bits = 4 * width - 2;
  u64 sizes = reader.number(min(width, 4u)) >> 4;
  if (width == 5) sizes |= u64(reader.number(1)) << 28;
  block.has_four_streams = format;
  block.literal_count = low_bits(sizes, bits);
  block.literals = reader.take(sizes >> bits);
  if (block.literal_kind == HUFFMAN) block.tree = block.literals;
  return block.tree.size;
}

__device__ inline bool read_sequences_header(Reader& reader, Block& block) {
  const u32 first = reader.number(1);
  block.sequence_count = first < 128   ? first
                         : first < 255 ? (first - 128 << 8) + reader.number(1)
                                       : 0x7f00 + reader.number(2);
  block.sequences = reader.rest;
  if (!block.sequence_count) return !reader.rest.size;
  const u32 modes = reader.number(1);
  bool has_tables = true;
#pragma unroll
  for (u32 field = 0; field < FIELDS; field++) {
    if (mode_of(field, modes) != REPEATED) block.tables[field] = block.sequences;
    has_tables &= block.tables[field].size > 0;
  }
  return has_tables && !(modes & 3);
}

// `block` comes as the frame's header or its previous block left it.
__device__ inline bool read_block(Reader& reader, Block& block) {
  enum { RAW_BLOCK, RUN_BLOCK, COMPRESSED_BLOCK };
  const u32 header = reader.number(3), kind = header >> 1 & 3, size = header >> 3;
  const Range content = reader.take(kind == RUN_BLOCK ? 1 : size);
  block.ends_frame = header & 1;
  if (block.ends_frame && block.has_checksum) block.checksum = reader.number(4);
  if (reader.is_cut_short || kind > COMPRESSED_BLOCK || size > block.largest) return false;
  if (kind == COMPRESSED_BLOCK) {
    Reader inner = {reader.stream, content};
    return read_literals_header(inner, block) && read_sequences_header(inner, block) &&
           !inner.is_cut_short;
  }
  block.literal_kind = kind == RAW_BLOCK ? RAW : RUN;
  block.literal_count = size;
  block.literals = content;
  block.sequence_count = 0;
  return true;
}

// Adds blocks to one stream's chain, and finds them their scratch memory.
struct Chain {
  Block* blocks;
  u64 streams, most_blocks, scratch_words;
  Taken* taken;
  u32 room;  // what the blocks so far have not surely used
  Block* last = nullptr;

  __device__ i64 add(Block& block) {
    const u32 least = block.literal_count + MIN_MATCH * block.sequence_count;
    if (least > min(room, block.largest)) return BAD_BLOCK;
    room -= least;
    const u32 literal_words = block.literal_kind == RAW ? 0 : (block.literal_count + 7) / 8;
    const u64 words = block.sequence_count + literal_words;
    block.scratch = atomicAdd(&taken->scratch, words);
    if (block.scratch + words > scratch_words) return FOR_HOST;
    const u64 number = last ? streams + atomicAdd(&taken->blocks, 1ull) : block.row;
    if (number >= most_blocks) return FOR_HOST;
    if (last) last->next = number;
    *(last = blocks + number) = block;
    return SOUND;
  }
};

__device__ inline i64 list_frames(Bytes stream, u32 row, Chain& chain) {
  Reader reader = {stream, {0, stream.size}};
  Block block = {row};
  while (reader.rest.size) {
    const u32 magic = reader.number(4);
    if ((magic & ~15u) == SKIPPABLE_MAGIC) {
      reader.take(reader.number(4));
      continue;
    }
    if (magic != MAGIC) return BAD_BLOCK;
    if (const i64 fault = read_frame_header(reader, chain.room, block)) return fault;
    for (; !block.ends_frame; block.starts_frame = false) {
      if (!read_block(reader, block)) return BAD_BLOCK;
      if (const i64 fault = chain.add(block)) return fault;
    }
  }
  return reader.is_cut_short ? BAD_BLOCK : SOUND;
}

// A thread takes one row. Every block that it hands out is fit for the next kernel, even if the
// stream's status is then a fault.
extern "C" __global__ void __launch_bounds__(WARP)
zstd_list_blocks(const u8* __restrict__ source, i64 source_size, const Row* __restrict__ rows,
                 i64 row_count, i64 target_size, Block* blocks, i64 most_blocks, i64 scratch_words,
                 Taken* taken, i64* statuses) {
  const u32 number = blockIdx.x * blockDim.x + threadIdx.x;
  if (number >= row_count) return;
  const Row row = rows[number];
  Block& first = blocks[number] = {number};
  i64 status = SOUND;
  if (!row.lies_within(source_size, target_size)) {
    status = BAD_ROW;
  } else if (!row.is_compressed()) {
    first.literal_count = row.size();
  } else if (row.room >= REFERENCE - 1) {
    status = FOR_HOST;
  } else {
    Chain chain = {blocks, u64(row_count), u64(most_blocks), u64(scratch_words), taken,
                   u32(row.room)};
    status = list_frames({source + row.start, u32(row.size())}, number, chain);
  }
  statuses[number] = status;
}
