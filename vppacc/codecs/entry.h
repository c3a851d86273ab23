// Where the stored bytes of one chunk are.

#include "host.h"

struct Entry {  // as `ENTRY` in arrays/_chunked/holders.py
  i64 number;
  i64 offset;
  i64 size;
  i64 skipped;
};
