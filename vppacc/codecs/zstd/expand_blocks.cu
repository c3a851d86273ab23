// Makes the bytes of each stream's blocks in turn, and checks what each frame says of its content.

#include "../expand.cuh"
#include "block.cuh"
#include "checksum.cuh"

// One stream's output. Every thread holds the same one.
template <u32 THREADS> struct Output {
  Expander<THREADS>& expander;
  u8* out;
  u32 room;
  u32 written = 0;
  u32 frame_start = 0;
  History history = {};

  __device__ bool add(const Block& block, const u64* sequences, const u8* literals) {
    if (block.starts_frame) frame_start = written, history = History::at_frame_start();
    const int count = block.sequence_count;
    // The literals that no sequence takes make one more, which has no match.
    const Progress whole = {block.literal_count, count ? block.matched : 0, 0};
    if (whole.literals + whole.matched > room - written) return false;
    const auto after = [&](int number) {
      if (number < 0) return Progress{};
      return number < count ? Progress::unpacked(sequences[number]) : whole;
    };
    const auto place_of = [&](const Progress& at) { return written + at.literals + at.matched; };

    u32 start = written;
    for (int first = 0; first <= count; first += THREADS) {
      const int number = first + threadIdx.x;
      const Progress from = after(number - 1), to = after(number);
      const u32 end = place_of(after(first + THREADS - 1));
      const Sequence own = {place_of(from), written + to.literals + from.matched, place_of(to),
                            from.literals, history.resolve(to.offset)};
      // An offset of 0 wraps round, and is refused too.
      if (__syncthreads_or(number < count && own.offset - 1 >= own.match_at - frame_start))
        return false;
      expander.expand(own, start, end, literals, out);
      start = end;
    }
    written = start;
    if (count) history = history.then(block.history);
    return true;
  }

  __device__ bool is_as_stated(const Block& last) const {
    __shared__ Hasher<THREADS> hasher;
    const u32 size = written - frame_start;
    if (last.frame_size != UNSTATED && last.frame_size != size) return false;
    if (!last.has_checksum) return true;
    const bool differs = hasher.checksum(out + frame_start, size) != last.checksum;
    return !__syncthreads_or(threadIdx.x == 0 && differs);
  }
};

// A thread block takes one row. Its status becomes its size, unless it is or becomes a fault.
template <u32 THREADS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS)
zstd_expand_blocks(const u8* source, const Row* rows, const Block* blocks, const u64* scratch,
                   u8* target, i64* statuses) {
  __shared__ Expander<THREADS> expander;
  if (statuses[blockIdx.x] < 0) return;
  expander.prepare();
  const Row& row = rows[blockIdx.x];
  Output<THREADS> output = {expander, target + row.place, u32(row.room)};
  bool is_sound;
  for (const Block* block = blocks + blockIdx.x;; block = blocks + block->next) {
    const u64* const sequences = scratch + block->scratch;
    const u8* const literals = block->literal_kind == RAW
                                   ? source + row.start + block->literals.start
                                   : reinterpret_cast<const u8*>(sequences + block->sequence_count);
    is_sound = output.add(*block, sequences, literals) &&
               (!block->ends_frame || output.is_as_stated(*block));
    if (!is_sound || !block->next) break;
  }
  if (threadIdx.x == 0) statuses[blockIdx.x] = is_sound ? i64(output.written) : BAD_BLOCK;
}
