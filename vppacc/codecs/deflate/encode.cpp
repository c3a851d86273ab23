// `Compressor`s over libdeflate, whose gzip header has no timestamp.

#include <memory>

#include "../host.h"

extern "C" {
struct Context;
typedef size_t Deflate(Context*, const u8* input, size_t size, u8* stream, size_t room);
Context* libdeflate_alloc_compressor(int level);
void libdeflate_free_compressor(Context*);
Deflate libdeflate_zlib_compress, libdeflate_gzip_compress;
}

// A context is made for one level.
static Context* threads_context(i64 level) {
  thread_local std::unique_ptr<Context, void (*)(Context*)> context(nullptr,
                                                                    libdeflate_free_compressor);
  thread_local i64 its_level;
  if (!context || its_level != level) context.reset(libdeflate_alloc_compressor(its_level = level));
  return context.get();
}

static i64 encode(Deflate deflate, const u8* input, i64 size, u8* stream, i64 level) {
  Context* const context = threads_context(level);
  const i64 written = context ? deflate(context, input, size, stream, stream_room(size)) : 0;
  return written ? written : NO_ROOM;
}

extern "C" i64 encode_zlib(const u8* input, i64 size, u8* stream, Settings settings) {
  return encode(libdeflate_zlib_compress, input, size, stream, settings.level);
}

extern "C" i64 encode_gzip(const u8* input, i64 size, u8* stream, Settings settings) {
  return encode(libdeflate_gzip_compress, input, size, stream, settings.level);
}
