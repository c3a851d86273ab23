// The life of a CUDA thread: it starts, gives way to the others when it must wait, and ends.
#pragma once
#include "block.h"

// A build that instruments every load and store should see the kernel's, not the scheduler's.
#ifdef __SANITIZE_THREAD__
#define SIMT_WAIT __attribute__((noinline, no_sanitize("thread"))) static
#else
#define SIMT_WAIT SIMT_INLINE
#endif

namespace simt {

static __thread Thread* self;

SIMT_INLINE Thread* next_thread(Thread& me) {
  Warp& warp = *me.warp;
  return __builtin_expect(warp.runnable != 0, 1) ? take_runnable(warp) : me.block->schedule(warp);
}

// A thread that ends hands its stack to one that has not started, so threads that never wait
// run as a plain loop. Not sanitized, because its frame is never unwound.
template <void (*Kernel)(const char* arguments)>
__attribute__((no_sanitize("address", "thread")))
static void run_threads(Fiber* from, Fiber* first) {
  arrive(*from);
  for (Thread* me = static_cast<Thread*>(first);;) {
    me->started = true;
    self = me;
    Kernel(me->block->arguments);
    me->started = false;
    me->warp->alive &= ~(1u << me->lane);
    Thread* next = next_thread(*me);
    if (next->started) leave_fiber(*me, *next);
    next->stack = me->stack;
    me = next;
  }
}

SIMT_INLINE void suspend(Thread& me) {
  Thread* next = next_thread(me);
  if (__builtin_expect(!next->started, 0)) prepare(*next, next->fresh_stack, me.block->entry);
  if (next != &me) switch_fiber(me, *next);
  self = &me;
}

// Waits for the lanes in `mask`, each of which brings a value. An empty mask waits for nobody.
SIMT_WAIT const Warp& exchange(Lanes mask, Word value) {
  Thread& me = *self;
  Warp& warp = *me.warp;
  warp.offered[me.lane] = value;
  warp.masks[me.lane] = mask;
  warp.at_collective |= 1u << me.lane;
  suspend(me);
  return warp;
}

// Waits for the whole block, and returns how many threads voted true.
SIMT_WAIT unsigned barrier(bool vote) {
  Thread& me = *self;
  me.block->votes_cast += vote;
  me.warp->at_barrier |= 1u << me.lane;
  suspend(me);
  return me.block->votes;
}

__attribute__((noinline)) static void yield() { suspend(*self); }

// Called by whatever a spin loop may be made of, so that the thread it waits for gets to run.
SIMT_INLINE void poll() {
  constexpr unsigned POLLS_PER_YIELD = 256;
  if (++self->block->polls % POLLS_PER_YIELD == 0) yield();
}

// Ends the whole launch.
[[noreturn]] __attribute__((noinline, cold)) static void fail(const char* fault,
                                                              const char* detail = "") {
  Thread& me = *self;
  me.block->report(me, fault, detail);
  leave_fiber(me, me.block->host);
}

}  // namespace simt
