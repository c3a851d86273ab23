// The state of a running block, shared by a kernel's library and the runner's.
#pragma once
#include "fiber.h"

struct alignas(4) uint3 {
  unsigned x, y, z;
};

namespace simt {

using Lanes = unsigned;  // one bit for each lane of a warp
using Word = unsigned long long;
using Entry = void (*)(Fiber* from, Fiber* thread);

constexpr unsigned WARP_SIZE = 32;

struct Block;
struct Warp;

struct Thread : Fiber {
  uint3 index;
  unsigned lane;
  Warp* warp;
  Block* block;
  Stack fresh_stack;  // unused if the thread takes over the stack of one that has ended
  bool started;
};

struct alignas(64) Warp {
  // What each lane brought to the collective that it waits at.
  Word offered[WARP_SIZE];
  Lanes masks[WARP_SIZE];

  // The outcome of the last collectives. It lasts until every released lane has had its turn.
  Word values[WARP_SIZE];
  Lanes released;
  Lanes nonzero;

  Lanes alive;
  Lanes runnable;
  Lanes at_collective;
  Lanes at_barrier;  // a lane that is alive and in none of these three sets has yielded

  Lanes existing;
  bool descending;  // the order in which lanes take their turns
  Thread* threads;
};

struct Block {
  uint3 index, size, grid_size;
  Entry entry;
  const char* arguments;
  void* dynamic_shared;
  unsigned votes_cast, votes;  // at the coming barrier, and at the last one
  unsigned polls;
  Thread host;  // the caller of the launch; scheduled when the block is over

  // The runner's services; pointers, so that a kernel's library links to nothing.
  Thread* (*schedule)(Warp&);  // picks a thread when no lane of this warp is runnable
  void (*report)(const Thread&, const char* fault, const char* detail);
};

SIMT_INLINE Thread* take_runnable(Warp& warp) {
  if (__builtin_expect(warp.descending, 0)) {
    unsigned lane = WARP_SIZE - 1 - __builtin_clz(warp.runnable);
    warp.runnable ^= 1u << lane;
    return warp.threads + lane;
  }
  unsigned lane = __builtin_ctz(warp.runnable);
  warp.runnable &= warp.runnable - 1;
  return warp.threads + lane;
}

// A table vectorizes on every processor; `1 << lane` does not.
static constexpr struct LaneBits {
  Lanes of[WARP_SIZE] = {};
  constexpr LaneBits() {
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) of[lane] = 1u << lane;
  }
} LANE_BITS;

template <class Test> SIMT_INLINE Lanes lanes_where(Test test) {
  Lanes lanes = 0;
#pragma GCC unroll 1  // leaves the loop to the vectorizer
  for (unsigned lane = 0; lane < WARP_SIZE; lane++)
    lanes |= LANE_BITS.of[lane] & -Lanes(test(lane));
  return lanes;
}

}  // namespace simt
