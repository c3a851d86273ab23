// Decoding a block's literals with one warp.

#include "block.cuh"
#include "fse.cuh"

// It lies in shared memory, and the whole warp calls its functions together.
class LiteralDecoder {
  static constexpr u32 LONGEST_CODE = 11, WEIGHTS_LOG = 6, STREAMS = 4, JUMP_TABLE = 6;
  // A stream gives this many literals for each visit to the device's memory.
  static constexpr u32 ROUND = 256, WINDOW = 384;
  static_assert(ROUND * LONGEST_CODE + 7 + 64 <= 8 * WINDOW, "a round stays within its window");

  u16 codes[1 << LONGEST_CODE];  // for the next `log` bits: the length of their code, and its byte
  Window<WINDOW> windows[STREAMS];
  union {
    u32 decoded[STREAMS][ROUND / 4 + 1];  // the spare word sets the rows on different banks
    struct {
      u8 weights[256];
      u8 equals[256];  // the symbols of one weight
      Distribution distribution;
      State states[1 << WEIGHTS_LOG];
    } tree;
  };

 public:
  __device__ bool decode(Bytes stream, const Block& block, u8* out) {
    Bytes coded = stream.in(block.literals);
    if (block.literal_kind == RUN) {
      const u32 count = block.literal_count;
      const u64 word = coded[0] * 0x0101010101010101ull;
      for (u32 i = lane(); 8 * i < count; i += WARP) reinterpret_cast<u64*>(out)[i] = word;
      return true;
    }
    const Bytes description = stream.in(block.tree);
    const u32 header = description[0], size = 1 + (header < 128 ? header : (header - 126) / 2);
    if (size >= description.size) return false;
    const u32 log = build_codes(read_weights({description.data + 1, size - 1}, header));
    if (block.literal_kind == HUFFMAN) coded = coded.after(size);
    return log && decode_streams(coded, block.has_four_streams, log, block.literal_count, out);
  }

 private:
  // Returns how many there are, or 0 if they are bad.
  __device__ u32 read_weights(Bytes bytes, u32 header) {
    if (header >= 128) {
      const u32 count = header - 127;
      for (u32 i = lane(); i < count; i += WARP)
        tree.weights[i] = bytes[i / 2] >> (i % 2 ? 0 : 4) & 15;
      return count;
    }
    const u32 end = windows[0].show(bytes, bytes.bits_below_mark());
    __syncwarp();
    return __shfl_sync(ALL_LANES, lane() ? 0 : decode_weights(bytes, end), 0);
  }

  // Two states take turns, until one would read beyond the start.
  __device__ u32 decode_weights(Bytes bytes, u32 place) {
    const u32 skipped = tree.distribution.read(bytes, WEIGHTS_LOG, LONGEST_CODE + 1);
    if (!skipped) return 0;
    const u32 log = tree.distribution.log;
    const int bits = bytes.after(skipped).bits_below_mark();
    if (bits < int(2 * log)) return 0;
    build_table(tree.distribution, [](u32) { return 0; }, tree.states);
    const u32 start = place - bits;
    State now = tree.states[windows[0].take(place, log)];
    State waiting = tree.states[windows[0].take(place, log)];
    for (u32 count = 0; count < 254; count++) {
      tree.weights[count] = now.symbol();
      place -= now.bits();
      if (place < start) {
        tree.weights[count + 1] = waiting.symbol();
        return count + 2;
      }
      u32 input = windows[0].bits_from(place);
      const State next = tree.states[now.next(input)];
      now = waiting, waiting = next;
    }
    return 0;
  }

  // Returns the length of the longest code, or 0 if the weights make no tree.
  __device__ u32 build_codes(u32 count) {
    __syncwarp();
    u32 total = 0;
    for (u32 i = lane(); i < count; i += WARP) total += 1 << tree.weights[i] >> 1;
    total = __shfl_sync(ALL_LANES, running_sum(total), WARP - 1);
    if (!total || total >= 1 << LONGEST_CODE) return 0;
    // The last symbol's weight is the one that completes a power of two.
    const u32 log = highest_bit(total) + 1, rest = (1 << log) - total;
    if (rest & (rest - 1)) return 0;
    if (lane() == 0) tree.weights[count] = highest_bit(rest) + 1;

    for (u32 weight = 1, filled = 0; weight <= log; weight++) {
      __syncwarp();
      u32 found = 0;
      for (u32 symbol = lane(); symbol - lane() <= count; symbol += WARP) {
        const bool has_it = symbol <= count && tree.weights[symbol] == weight;
        const u32 lanes = __ballot_sync(ALL_LANES, has_it);
        if (has_it) tree.equals[found + __popc(low_bits(lanes, lane()))] = symbol;
        found += __popc(lanes);
      }
      if (weight == 1 && !found) return 0;
      __syncwarp();
      const u32 entries = found << (weight - 1);
      for (u32 i = lane(); i < entries; i += WARP)
        codes[filled + i] = (log + 1 - weight) | tree.equals[i >> (weight - 1)] << 8;
      filled += entries;
    }
    return log;
  }

  // A lane decodes each stream, and the warp does their loads and stores.
  __device__ bool decode_streams(Bytes coded, bool are_four, u32 log, u32 count, u8* out) {
    const u32 streams = are_four ? STREAMS : 1, share = (count + streams - 1) / streams;
    const auto count_in = [=](u32 i) { return i < streams ? min(share, count - i * share) : 0; };
    Range own = {0, coded.size};
    if (are_four) {
      const u32 size = lane() < STREAMS - 1 ? coded.number(2 * lane(), 2) : 0;
      const u32 start = JUMP_TABLE + running_sum(size) - size;
      if (count < 6 || __any_sync(ALL_LANES, start > coded.size)) return false;
      own = {start, lane() < STREAMS - 1 ? size : coded.size - start};
    }
    int unread = lane() < streams ? coded.in(own).bits_below_mark() : 0;

    for (u32 done = 0; done < share; done += ROUND) {
      if (__any_sync(ALL_LANES, unread < 0)) return false;
      u32 place = 0;
#pragma unroll
      for (u32 i = 0; i < STREAMS; i++) {
        const Range range = {__shfl_sync(ALL_LANES, own.start, i),
                             __shfl_sync(ALL_LANES, own.size, i)};
        const u32 end = windows[i].show(coded.in(range), __shfl_sync(ALL_LANES, unread, i));
        if (lane() == i) place = end;
      }
      __syncwarp();
      const auto due_in = [=](u32 i) { return min(count_in(i) - min(count_in(i), done), +ROUND); };
      if (lane() < streams) unread -= place - decode_round(place, log, due_in(lane()));
      __syncwarp();
#pragma unroll
      for (u32 i = 0; i < STREAMS; i++)
        for (u32 k = lane(); k < due_in(i); k += WARP)
          out[i * share + done + k] = reinterpret_cast<const u8*>(decoded[i])[k];
      __syncwarp();
    }
    return __all_sync(ALL_LANES, unread == 0);
  }

  // Returns the place that it has come to.
  __device__ u32 decode_round(u32 place, u32 log, u32 count) {
    const Window<WINDOW>& window = windows[lane()];
    u32* const words = decoded[lane()];
    for (u32 i = 0; i < count / 4; i++) {
      u32 high = window.bits_from(place - 32), low = window.bits_from(place - 64);
      u32 lengths = 0, word = 0;
#pragma unroll
      for (u32 k = 0; k < 4; k++) {
        const u32 code = codes[high >> (32 - log)];
        high = __funnelshift_l(low, high, code);
        low <<= code % 32;
        lengths += code;
        word = __byte_perm(word, code, 0x5321);
      }
      words[i] = word;
      place -= lengths & 0xff;
    }
    for (u32 i = count & ~3u; i < count; i++) {
      const u32 code = codes[window.bits_from(place - 32) >> (32 - log)];
      reinterpret_cast<u8*>(words)[i] = code >> 8;
      place -= code & 0xff;
    }
    return place;
  }
};
