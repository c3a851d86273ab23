// What the host's C++ shares. It can include the headers of the kernels.

#include <stdlib.h>
#include <string.h>

#include <algorithm>

#define __device__
using std::max;
using std::min;

#include "common.cuh"

constexpr i64 LINE = 64;  // of the cache; a vector that lies across two is slow to store

// Decodes one stream, which may be any bytes at all, and never writes past its room. It returns the
// number of bytes that it wrote, or BAD_BLOCK. Any number of threads may call it at once.
typedef i64 (*Decoder)(const u8* stream, i64 size, u8* output, i64 room);

// A status of a `Decoder` or a `Compressor`: its library could not allocate.
constexpr i64 NO_ROOM = -3;

// What an array's metadata asks of a codec, in that codec's own terms.
struct Settings {
  i64 level;
  i64 has_checksum;
};

// Compresses some bytes into one stream, and returns its size, or NO_ROOM. The stream depends on
// those bytes and the settings alone. Any number of threads may call it at once.
typedef i64 (*Compressor)(const u8* input, i64 size, u8* stream, Settings settings);

// The room that a `Compressor` has. It is more than any of the libraries asks for.
constexpr i64 stream_room(i64 size) { return size + size / 128 + 128; }  // as in plan.py
