// One of the stages that a chunk went through when it was written, and what can go wrong in it.

#include "host.h"

// A `Layout` of chunk.cuh is a kind too.
enum : i64 { SHUFFLE = 5, FLETCHER32, CRC32C };  // as `Kind` in stages.py

struct Stage {  // as in `table_of`, in stages.py
  i64 kind;
  Decoder decoder;
  i64 item_size;
  i64 blosc_format;  // the number by which Blosc's header names the codec
};

enum Fault : i64 {  // as `_CAUSES` in stages.py
  SOUND,
  FOREIGN,  // only the chunk's own library can tell
  NO_MEMORY,
  CUT_SHORT,
  WRONG_SIZE,
  BAD_HEADER,
  BAD_STREAM,
  BAD_CHECKSUM,
};
