// Decoding a block's sequences with one warp.
//
// Only the way from state to state is serial. One lane follows it for 32 sequences, and notes where
// each one's bits are. Then every lane works out one sequence.

#include "block.cuh"
#include "fse.cuh"

// A symbol stands for a range of values, and extra bits choose one. The ranges lie end to end.
struct Alphabet {
  u32 symbols, most_log, least_value;
  u8 extra_bits[MOST_SYMBOLS];
  u32 default_log, default_symbols;
  signed char default_counts[MOST_SYMBOLS];
  u32 baselines[MOST_SYMBOLS];

  __device__ constexpr Alphabet with_baselines() const {
    Alphabet whole = *this;
    for (u32 symbol = 0, value = least_value; symbol < symbols; value += 1u << extra_bits[symbol++])
      whole.baselines[symbol] = value;
    return whole;
  }
};

__device__ const Alphabet ALPHABETS[FIELDS] = {
    Alphabet{36, 9, 0,
             {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9,
              10, 11, 12, 13, 14, 15, 16},
             6, 36,
             {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1,
              1, 1, 1, -1, -1, -1, -1}}
        .with_baselines(),
    Alphabet{32, 8, 1,
             {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23,
              24, 25, 26, 27, 28, 29, 30, 31},
             5, 29,
             {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1,
              -1, -1}}
        .with_baselines(),
    Alphabet{53, 9, MIN_MATCH,
             {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
              0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
             6, 53,
             {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
              1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}}
        .with_baselines()};

// Reads how one field is coded, and drops that from `bytes`.
__device__ inline bool read_distribution(Mode mode, const Alphabet& alphabet, Bytes& bytes,
                                         Distribution& found) {
  u32 size = 0;
  if (mode == PREDEFINED) {
    found.log = alphabet.default_log;
    found.symbols = alphabet.default_symbols;
    for (u32 i = 0; i < alphabet.default_symbols; i++) found.counts[i] = alphabet.default_counts[i];
  } else if (mode == ONE_SYMBOL) {
    const u32 symbol = bytes[size++];
    if (!bytes.size || symbol >= alphabet.symbols) return false;
    found.log = 0;
    found.symbols = symbol + 1;
    for (u32 i = 0; i <= symbol; i++) found.counts[i] = i == symbol;
  } else if (mode == DESCRIBED) {
    if (!(size = found.read(bytes, alphabet.most_log, alphabet.symbols))) return false;
  }
  bytes = bytes.after(size);
  return true;
}

// It lies in shared memory, and the whole warp calls its functions together.
class SequenceDecoder {
  static constexpr u32 MOST_BITS = (16 + 9) + (31 + 8) + (16 + 9);  // of one sequence

  struct alignas(16) Stop {
    State literal, offset, match;
    u32 place;
  };

  State literal_states[512], offset_states[256], match_states[512];
  Window<1024> window;
  union {
    Distribution distributions[FIELDS + 1];
    Stop stops[WARP];
  };

 public:
  __device__ bool decode(Bytes stream, Block& block, u64* out) {
    Bytes coded;
    if (!build_tables(stream, block, coded)) return false;
    const int bits = coded.bits_below_mark();
    if (bits < 0) return false;
    Stop stop;
    stop.place = window.show(coded, bits);
    int start = stop.place - bits;  // where the stream's bits begin, which may be before the window
    __syncwarp();
    stop.literal = literal_states[window.take(stop.place, distributions[LITERAL_LENGTH].log)];
    stop.offset = offset_states[window.take(stop.place, distributions[OFFSET].log)];
    stop.match = match_states[window.take(stop.place, distributions[MATCH_LENGTH].log)];

    const u32 count = block.sequence_count, literal_count = block.literal_count;
    const u32 most_matched = block.largest - literal_count;
    u32 literals = 0, matched = 0;
    History history = History::unchanged();
    for (u32 number = lane(); number - lane() < count; number += WARP) {
      __syncwarp();
      if (stop.place < WARP * MOST_BITS) {
        const int unread = stop.place - start;
        stop.place = window.show(coded, unread);
        start = stop.place - unread;
        __syncwarp();
      }
      if (lane() == 0) walk(stop);
      stop.place = __shfl_sync(ALL_LANES, stop.place, 0);
      __syncwarp();

      Stop own = stops[lane()];
      const u32 offset_value = take_value(OFFSET, own.offset, own.place);
      const u32 match_length = take_value(MATCH_LENGTH, own.match, own.place);
      const u32 literal_length = take_value(LITERAL_LENGTH, own.literal, own.place);
      const History change = History::changed_by(offset_value, literal_length);
      history = history.then(running_history(change));
      literals += running_sum(literal_length);
      matched += running_sum(match_length);

      const bool is_last = number == count - 1;
      const bool is_bad = literals > literal_count || matched > most_matched ||
                          (is_last ? int(own.place) != start : int(own.place) < start);
      if (__any_sync(ALL_LANES, number < count && is_bad)) return false;
      if (number < count) out[number] = Progress{literals, matched, history.first}.packed();
      if (is_last) block.matched = matched, block.history = history;
      history = history.of_lane(WARP - 1);
      literals = __shfl_sync(ALL_LANES, literals, WARP - 1);
      matched = __shfl_sync(ALL_LANES, matched, WARP - 1);
    }
    return true;
  }

 private:
  // A lane builds each field's table, from whichever block gave it. To find its description, the
  // lane must read those before it. One more lane reads the block's own, to find what follows them.
  __device__ bool build_tables(Bytes stream, const Block& block, Bytes& coded) {
    const u32 own = lane();
    bool is_sound = true;
    Bytes bytes = stream.in(own < FIELDS ? block.tables[own] : block.sequences);
    const u32 modes = bytes[0];
    bytes = bytes.after(1);
#pragma unroll 1
    for (u32 field = 0; field < FIELDS; field++) {
      if (is_sound && field <= own && own <= FIELDS)
        is_sound =
            read_distribution(mode_of(field, modes), ALPHABETS[field], bytes, distributions[own]);
      __syncwarp();
    }
    if (!__all_sync(ALL_LANES, is_sound)) return false;
    if (own < FIELDS) {
      State* const table = own == OFFSET ? offset_states : own ? match_states : literal_states;
      const u8* const extra_bits = ALPHABETS[own].extra_bits;
      build_table(distributions[own], [=](u32 symbol) { return extra_bits[symbol]; }, table);
    }
    const Bytes all = stream.in(block.sequences);
    coded = all.after(all.size - __shfl_sync(ALL_LANES, bytes.size, FIELDS));
    return true;
  }

  // It may go past the last sequence, which does no harm. The bits for the next states come last.
  __device__ void walk(Stop& stop) {
#pragma unroll 8
    for (u32 i = 0; i < WARP; i++) {
      stops[i] = stop;
      stop.place -= State{stop.literal.word + stop.offset.word + stop.match.word}.total_bits();
      u32 input = window.bits_from(stop.place);
      stop.offset = offset_states[stop.offset.next(input)];
      stop.match = match_states[stop.match.next(input)];
      stop.literal = literal_states[stop.literal.next(input)];
    }
  }

  __device__ u32 take_value(Field field, State state, u32& place) const {
    const u32 extra = window.take(place, state.total_bits() - state.bits());
    return ALPHABETS[field].baselines[state.symbol()] + extra;
  }
};
