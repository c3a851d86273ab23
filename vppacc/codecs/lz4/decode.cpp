// A `Decoder` over liblz4.

#include "../host.h"

extern "C" {
int LZ4_decompress_safe(const u8* stream, u8* output, int size, int room);

i64 decode_lz4(const u8* stream, i64 size, u8* output, i64 room) {
  if (max(size, room) > LARGEST_ROOM) return BAD_BLOCK;
  return max(BAD_BLOCK, i64(LZ4_decompress_safe(stream, output, size, room)));
}
}
