// A `Decoder` over libzstd, which goes through all the frames of a stream and tests their checksums.

#include <memory>

#include "../host.h"

extern "C" {
struct Context;
Context* ZSTD_createDCtx();
size_t ZSTD_freeDCtx(Context*);
size_t ZSTD_decompressDCtx(Context*, u8* output, size_t room, const u8* stream, size_t size);
unsigned ZSTD_isError(size_t result);

i64 decode_zstd(const u8* stream, i64 size, u8* output, i64 room) {
  // Making a context takes as long as decoding one of bitshuffle's blocks.
  thread_local std::unique_ptr<Context, size_t (*)(Context*)> context(nullptr, ZSTD_freeDCtx);
  if (!context) context.reset(ZSTD_createDCtx());
  if (!context) return NO_ROOM;
  const size_t written = ZSTD_decompressDCtx(context.get(), output, room, stream, size);
  return ZSTD_isError(written) ? BAD_BLOCK : written;
}
}
