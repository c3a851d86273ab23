// The checksums that formats put after a chunk. Those inside a stream are its library's to test.

#include "host.h"

constexpr i64 CHECKSUM_BYTES = 4;

extern "C" u32 crc32c_value(const u8* data, size_t size);  // from google-crc32c

// HDF5's own, over big-endian words of 16 bits. No library offers it to C, and HDF5's serial loop
// would take longer than decoding, so this one keeps its sums in lanes.
static u32 fletcher32(const u8* data, i64 size) {
  constexpr i64 LANES = 32, MOST_ROUNDS = 256;  // a lane's sum of sums then fits in 32 bits
  // HDF5 adds each carry back in, so a sum that was ever above 0 stays so.
  const auto fold = [](u64 sum) { return sum ? (sum - 1) % 65535 + 1 : 0; };
  u64 sum = 0, sum_of_sums = 0;
  while (const i64 rounds = min(size / (2 * LANES), MOST_ROUNDS)) {
    u32 sums[LANES] = {}, sums_of_sums[LANES] = {};
    for (i64 round = 0; round < rounds; round++, data += 2 * LANES)
      for (i64 lane = 0; lane < LANES; lane++) {
        u16 word;
        memcpy(&word, data + 2 * lane, sizeof word);
        sums_of_sums[lane] += sums[lane] += u16(word << 8 | word >> 8);
      }
    sum_of_sums += sum * rounds * LANES;
    for (i64 lane = 0; lane < LANES; lane++) {
      sum += sums[lane];
      sum_of_sums += u64(sums_of_sums[lane]) * LANES - u64(sums[lane]) * lane;
    }
    sum = fold(sum), sum_of_sums = fold(sum_of_sums), size -= rounds * 2 * LANES;
  }
  for (i64 i = 0; i < size; i += 2)
    sum_of_sums += sum += data[i] << 8 | (i + 1 < size ? data[i + 1] : 0);
  return fold(sum_of_sums) << 16 | fold(sum);
}

// Before version 1.6.3, HDF5 took the words in the machine's order, and it still accepts those sums.
static bool matches_fletcher32(const u8* data, i64 size, u32 stored) {
  const u32 sum = fletcher32(data, size);
  return stored == sum || stored == ((sum & 0x00ff00ff) << 8 | (sum >> 8 & 0x00ff00ff));
}
