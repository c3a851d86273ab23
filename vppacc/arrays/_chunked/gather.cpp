// Reads many small chunks, for each of which Python would take longer than the system does.

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../../codecs/host.h"
#include "../../codecs/entry.h"

// Each of these returns 0 or an error's number. A file that has shrunk is stale.
static int read_range(int fd, i64 offset, i64 size, u8* memory) {
  while (size) {
    const i64 count = pread(fd, memory, size, offset);
    if (count == 0) return ESTALE;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) memory += count, offset += count, size -= count;
  }
  return 0;
}

// Puts the chunks end to end. Neighbours in the file share one read.
extern "C" i64 read_ranges(i64 fd, const Entry* entries, i64 count, u8* memory) {
  for (i64 row = 0; row < count;) {
    const i64 offset = entries[row].offset;
    i64 size = 0;
    while (row < count && entries[row].offset == offset + size) size += entries[row++].size;
    if (const int error = read_range(fd, offset, size, memory)) return error;
    memory += size;
  }
  return 0;
}

// From here on, an entry's offset is that of its file's name in `names`, and `culprit` is left at
// the row that failed.

// Sets each size, to -1 for a chunk that was never written.
extern "C" i64 measure_files(i64 folder, const char* names, Entry* entries, i64 count, i64* culprit) {
  for (i64& row = *culprit = 0; row < count; row++) {
    struct stat status;
    const bool exists = fstatat(folder, names + entries[row].offset, &status, 0) == 0;
    if (!exists && errno != ENOENT && errno != ENOTDIR) return errno;
    entries[row].size = exists ? status.st_size : -1;
  }
  return 0;
}

static int read_file(int folder, const char* name, i64 size, u8* memory) {
  // A FIFO must not keep us waiting, but a file server that holds a lease has to give it up.
  constexpr int FLAGS = O_RDONLY | O_CLOEXEC | O_NOCTTY;
  int fd = openat(folder, name, FLAGS | O_NONBLOCK);
  if (fd < 0 && errno == EWOULDBLOCK) fd = openat(folder, name, FLAGS);
  if (fd < 0) return errno == ENOENT ? ESTALE : errno;
  struct stat status;
  const int error = fstat(fd, &status)       ? errno
                    : status.st_size != size ? ESTALE
                                             : read_range(fd, 0, size, memory);
  close(fd);
  return error;
}

// Puts the chunks end to end.
extern "C" i64 read_files(i64 folder, const char* names, const Entry* entries, i64 count, u8* memory,
                          i64* culprit) {
  for (i64& row = *culprit = 0; row < count; memory += entries[row++].size)
    if (const int error = read_file(folder, names + entries[row].offset, entries[row].size, memory))
      return error;
  return 0;
}
