// The memory in which a thread takes chunks through their stages.

#include "host.h"

// Memory that a thread keeps from chunk to chunk, since the system has to clear each new page.
class Scratch {
  u8* bytes = nullptr;
  i64 room = 0;

 public:
  // Its contents are lost. It is null if there is no memory.
  u8* of(i64 size) {
    if (size > room) {
      free(bytes);
      bytes = static_cast<u8*>(aligned_alloc(LINE, (size + LINE - 1) / LINE * LINE));
      room = bytes ? size : 0;
    }
    return bytes;
  }
  void keep_at_most(i64 size) {
    if (room > size) free(bytes), bytes = nullptr, room = 0;
  }
  ~Scratch() { free(bytes); }
};

struct Workspace {
  Scratch between_stages[2], shuffled, spare;

  void trim() {
    for (Scratch* each : {between_stages, between_stages + 1, &shuffled, &spare})
      each->keep_at_most(32 << 20);
  }
};
