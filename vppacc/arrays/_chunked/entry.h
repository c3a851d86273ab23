// Where the stored bytes of one chunk are.

#include "../../codecs/common.cuh"

struct Entry {  // as `ENTRY` in holders.py
  i64 number;
  i64 offset;
  i64 size;
  i64 skipped;
};
