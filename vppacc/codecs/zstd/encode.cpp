// A `Compressor` over libzstd. A stream is one frame, which states the size of its content.

#include <memory>

#include "../host.h"

// The highest levels take hundreds of MiB for a large chunk, and far longer than allocating them.
constexpr size_t LARGEST_KEPT_CONTEXT = 64 << 20;

extern "C" {
struct Context;
enum Parameter { LEVEL = 100, HAS_CHECKSUM = 201 };
Context* ZSTD_createCCtx();
size_t ZSTD_freeCCtx(Context*);
size_t ZSTD_sizeof_CCtx(const Context*);
size_t ZSTD_CCtx_setParameter(Context*, Parameter, int value);
size_t ZSTD_compress2(Context*, u8* stream, size_t room, const u8* input, size_t size);
unsigned ZSTD_isError(size_t result);

i64 encode_zstd(const u8* input, i64 size, u8* stream, Settings settings) {
  thread_local std::unique_ptr<Context, size_t (*)(Context*)> context(nullptr, ZSTD_freeCCtx);
  if (!context) context.reset(ZSTD_createCCtx());
  if (!context) return NO_ROOM;
  ZSTD_CCtx_setParameter(context.get(), LEVEL, settings.level);
  ZSTD_CCtx_setParameter(context.get(), HAS_CHECKSUM, settings.has_checksum);
  const size_t written = ZSTD_compress2(context.get(), stream, stream_room(size), input, size);
  const bool failed = ZSTD_isError(written);
  if (failed || ZSTD_sizeof_CCtx(context.get()) > LARGEST_KEPT_CONTEXT) context.reset();
  return failed ? NO_ROOM : written;
}
}
