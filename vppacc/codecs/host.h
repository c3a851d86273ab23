// What the host's C++ shares. It can include the headers of the kernels.

#include <stdlib.h>
#include <string.h>

#include <algorithm>

#define __device__
using std::max;
using std::min;

#include "common.cuh"

// Decodes one stream, which may be any bytes at all, and never writes past its room. It returns the
// number of bytes that it wrote, or BAD_BLOCK. Any number of threads may call it at once.
typedef i64 (*Decoder)(const u8* stream, i64 size, u8* output, i64 room);

// A status of a `Decoder`: its library could not allocate.
constexpr i64 NO_ROOM = -3;
