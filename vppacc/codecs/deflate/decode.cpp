// `Decoder`s over libdeflate, which tests the checksum at the end of each stream.

#include <memory>

#include "../host.h"

extern "C" {
struct Context;
typedef int Inflate(Context*, const u8* stream, size_t size, u8* output, size_t room, size_t* read,
                    size_t* written);
Context* libdeflate_alloc_decompressor();
void libdeflate_free_decompressor(Context*);
Inflate libdeflate_zlib_decompress_ex, libdeflate_gzip_decompress_ex;
}

static Context* threads_context() {
  thread_local std::unique_ptr<Context, void (*)(Context*)> context(nullptr,
                                                                    libdeflate_free_decompressor);
  if (!context) context.reset(libdeflate_alloc_decompressor());
  return context.get();
}

extern "C" i64 decode_zlib(const u8* stream, i64 size, u8* output, i64 room) {
  Context* const context = threads_context();
  if (!context) return NO_ROOM;
  size_t read, written;
  if (libdeflate_zlib_decompress_ex(context, stream, size, output, room, &read, &written))
    return BAD_BLOCK;
  return written;
}

// A gzip file is a series of members, each of which may be padded with zeros.
extern "C" i64 decode_gzip(const u8* stream, i64 size, u8* output, i64 room) {
  Context* const context = threads_context();
  if (!context) return NO_ROOM;
  i64 at = 0, done = 0;
  do {
    size_t read, written;
    if (libdeflate_gzip_decompress_ex(context, stream + at, size - at, output + done, room - done,
                                      &read, &written))
      return BAD_BLOCK;
    done += written;
    for (at += read; at < size && !stream[at];) at++;
  } while (at < size);
  return done;
}
