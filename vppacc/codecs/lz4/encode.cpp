// `Compressor`s over liblz4. Both clear their tables for each stream.

#include "../workspace.h"

extern "C" {
int LZ4_compress_fast(const u8* input, u8* stream, int size, int room, int acceleration);
int LZ4_sizeofStateHC();
int LZ4_compress_HC_extStateHC(u8* state, const u8* input, u8* stream, int size, int room,
                               int level);

// Its level is liblz4's acceleration.
i64 encode_lz4(const u8* input, i64 size, u8* stream, Settings settings) {
  return LZ4_compress_fast(input, stream, size, stream_room(size), settings.level);
}

i64 encode_lz4hc(const u8* input, i64 size, u8* stream, Settings settings) {
  thread_local Scratch scratch;
  u8* const state = scratch.of(LZ4_sizeofStateHC());
  if (!state) return NO_ROOM;
  return LZ4_compress_HC_extStateHC(state, input, stream, size, stream_room(size), settings.level);
}
}
