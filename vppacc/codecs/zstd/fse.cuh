// The tables of Finite State Entropy, which codes the sequences and the weights of a Huffman tree.
// One thread reads and builds a table, in shared memory.

#include "bytes.cuh"

constexpr u32 MOST_SYMBOLS = 53;
constexpr int RARE = -1;  // the count of a symbol that deserves less than one state

// How many of the 2^log states each symbol has.
struct Distribution {
  u32 log;
  u32 symbols;
  short counts[MOST_SYMBOLS + 1];

  // Returns the size of the description, or 0 if it is bad.
  __device__ u32 read(Bytes bytes, u32 most_log, u32 most_symbols) {
    u32 place = 0, held = 0, buffer = 0;
    const auto peek = [&] {
      if (held < 16) {
        buffer |= bytes.number((place + held) / 8, 2) << held;
        held += 16;
      }
      return buffer;
    };
    const auto skip = [&](u32 count) { buffer >>= count, held -= count, place += count; };

    log = 5 + (peek() & 15);
    skip(4);
    if (log > most_log) return 0;
    u32 symbol = 0;
    for (u32 left = 1 << log; left;) {
      if (symbol >= most_symbols) return 0;
      // The values go up to left + 1. The smallest take a bit less, as far as codes are spare.
      const u32 bits = highest_bit(left + 1), spare = (2 << bits) - 2 - left;
      const u32 longer = low_bits(peek(), bits + 1), shorter = low_bits(longer, bits);
      const int count = (shorter < spare || longer == shorter ? shorter : longer - spare) - 1;
      skip(bits + (shorter >= spare));
      counts[symbol++] = count;
      left -= count == RARE ? 1 : count;
      for (u32 more = count ? 0 : 3; more == 3;) {
        more = peek() & 3;
        skip(2);
        if (symbol + more >= most_symbols) return 0;
        for (u32 i = 0; i < more; i++) counts[symbol++] = 0;
      }
    }
    symbols = symbol;
    const u32 size = (place + 7) / 8;
    return size <= bytes.size ? size : 0;
  }
};

// What a state means. It is laid out so that the serial loops need few instructions: a shift by the
// whole word takes its lowest five bits, and the sum of three words adds up their total bits.
struct State {
  u32 word;

  __device__ static State of(u32 symbol, u32 extra_bits, u32 base, u32 bits) {
    return {bits | bits + extra_bits << 8 | symbol << 16 | base << 23};
  }

  __device__ u32 symbol() const { return word >> 16 & 63; }
  // Those that choose the next state, and those together with the ones that follow its symbol.
  __device__ u32 bits() const { return word % 32; }
  __device__ u32 total_bits() const { return __byte_perm(word, 0, 0x4441); }

  // Takes its bits from the low end of `input`.
  __device__ u32 next(u32& input) const {
    const u32 state = (word >> 23) + (input & ~__funnelshift_l(0, ~0u, word));
    input = __funnelshift_r(input, 0, word);
    return state;
  }
};

// It uses up the distribution's counts.
template <class ExtraBits>
__device__ inline void build_table(Distribution& from, ExtraBits extra_bits_of, State* table) {
  const u32 log = from.log, symbols = from.symbols, size = 1 << log;
  u32 common = size;
  for (u32 symbol = 0; symbol < symbols; symbol++)
    if (from.counts[symbol] == RARE) table[--common].word = symbol;

  const u32 step = size / 2 + size / 8 + 3;
  for (u32 symbol = 0, state = 0; symbol < symbols; symbol++) {
    const int count = from.counts[symbol];
    if (count == RARE) from.counts[symbol] = 1;
    for (int i = 0; i < count; i++) {
      table[state].word = symbol;
      do state = (state + step) & (size - 1);
      while (state >= common);
    }
  }

  for (u32 state = 0; state < size; state++) {
    const u32 symbol = table[state].word, turn = from.counts[symbol]++;
    const u32 bits = log - highest_bit(turn);
    table[state] = State::of(symbol, extra_bits_of(symbol), (turn << bits) - size, bits);
  }
}
