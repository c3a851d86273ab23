// Runs a grid on the calling thread: blocks in index order, a fiber for each CUDA thread.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "simt/block.h"

#ifdef SIMT_ASAN
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#endif

namespace simt {
namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t MAX_DYNAMIC_SHARED = 227 << 10;
// A GPU gives a thread at most 512 KiB. The odd cache lines spread the stacks over cache sets.
constexpr size_t STACK_BYTES = (576 << 10) + 5 * 64;
constexpr size_t GUARD_BYTES = 64 << 10;
// A warp that loops over collectives may be waiting for another warp.
constexpr unsigned COLLECTIVES_PER_TURN = 64;
constexpr Word UNDEFINED = 0xA5A5A5A5A5A5A5A5;

// What Python packs. The kernel's arguments follow it.
struct __attribute__((packed)) Launch {
  Entry entry;
  uint3 grid, block;
  unsigned shared_bytes;
  bool descending;
};

// Address space, committed only where it is touched.
class Mapping {
 public:
  ~Mapping() { release(); }

  // Returns the end of at least `bytes` above a guard, or null.
  char* reserve(size_t bytes) {
    bytes += GUARD_BYTES;
    if (bytes <= size_) return start_ + size_;
    release();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    start_ = static_cast<char*>(start);
    size_ = bytes;
    madvise(start_, size_, MADV_NOHUGEPAGE);
    mprotect(start_, GUARD_BYTES, PROT_NONE);
    return start_ + size_;
  }

 private:
  void release() {
    if (size_) munmap(start_, size_);
    size_ = 0;
  }

  char* start_ = nullptr;
  size_t size_ = 0;
};

class Runner : Block {
 public:
  const char* run(const Launch& launch) {
    if (!configure(launch)) return "there is no memory for the threads' stacks";
    for (index.z = 0; index.z < grid_size.z; index.z++)
      for (index.y = 0; index.y < grid_size.y; index.y++)
        for (index.x = 0; index.x < grid_size.x; index.x++) {
          run_block();
          if (fault_[0]) return abandon();
        }
    return nullptr;
  }

 private:
  bool configure(const Launch& launch) {
    uint3 wanted = launch.block;
    bool as_before = !memcmp(&wanted, &size, sizeof size) &&
                     launch.descending == warps_[0].descending;
    if (!as_before && !lay_out_threads(wanted, launch.descending)) return false;
    grid_size = launch.grid;
    entry = launch.entry;
    arguments = reinterpret_cast<const char*>(&launch + 1);
    dynamic_shared = shared_;
    schedule = [](Warp& warp) { return static_cast<Runner*>(warp.threads->block)->pick(warp); };
    report = [](const Thread& thread, const char* fault, const char* detail) {
      static_cast<Runner*>(thread.block)->describe(thread, fault, detail);
    };
    host.started = true;
    fault_[0] = 0;
#ifdef SIMT_ASAN
    __asan_poison_memory_region(shared_, sizeof shared_);
    __asan_unpoison_memory_region(shared_, launch.shared_bytes);
#endif
    memset(shared_, UNDEFINED & 0xFF, launch.shared_bytes);
    return true;
  }

  bool lay_out_threads(uint3 wanted, bool descending) {
    thread_count_ = wanted.x * wanted.y * wanted.z;
    warp_count_ = (thread_count_ + WARP_SIZE - 1) / WARP_SIZE;
    char* top = stacks_.reserve(thread_count_ * STACK_BYTES);
    size = top ? wanted : uint3{};
    if (!top) return false;
    for (unsigned t = 0; t < thread_count_; t++) {
      Thread& thread = threads_[t];
      thread.index = {t % size.x, t / size.x % size.y, t / size.x / size.y};
      thread.lane = t % WARP_SIZE;
      thread.warp = &warps_[descending ? warp_count_ - 1 - t / WARP_SIZE : t / WARP_SIZE];
      thread.warp->threads = &thread - thread.lane;
      thread.warp->existing = ~0u >> (WARP_SIZE - 1 - thread.lane);
      thread.warp->descending = descending;
      thread.block = this;
      // A little room at the top reads as a null return address, where backtraces end.
      thread.fresh_stack = {top - (t + 1) * STACK_BYTES, STACK_BYTES - 64};
    }
    return true;
  }

  void run_block() {
    for (unsigned w = 0; w < warp_count_; w++) {
      Warp& warp = warps_[w];
      warp.alive = warp.runnable = warp.existing;
      warp.at_collective = warp.at_barrier = 0;
    }
    votes_cast = turn_ = polls = 0;
    Thread& first = *take_runnable(warps_[0]);
    prepare(first, first.fresh_stack, entry);
    switch_fiber(host, first);
  }

  // Forgets the threads that a fault left half way.
  const char* abandon() {
    for (unsigned t = 0; t < thread_count_; t++) {
      threads_[t].started = false;
#ifdef SIMT_ASAN
      __asan_unpoison_memory_region(threads_[t].fresh_stack.bottom, STACK_BYTES);
#endif
    }
    return fault_;
  }

  Thread* pick(Warp& current) {
    if (++turn_ % COLLECTIVES_PER_TURN && release_collectives(current))
      return take_runnable(current);
    Warp* warp = &current;
    for (unsigned left = warp_count_; left && !fault_[0]; left--) {
      if (++warp == warps_ + warp_count_) warp = warps_;
      if (wake(*warp)) return take_runnable(*warp);
    }
    return fault_[0] ? &host : release_barrier();
  }

  bool wake(Warp& warp) {
    if (warp.runnable) return true;
    Lanes yielded = warp.alive & ~warp.at_collective & ~warp.at_barrier;
    release_collectives(warp);
    warp.runnable |= yielded;
    return warp.runnable && !fault_[0];
  }

  // Completes each collective that all its living lanes have reached.
  bool release_collectives(Warp& warp) {
    Lanes released = 0;
    for (Lanes waiting = warp.at_collective; waiting;) {
      unsigned lane = __builtin_ctz(waiting);
      Lanes mask = warp.masks[lane];
      Lanes group = waiting & lanes_where([&](unsigned i) { return warp.masks[i] == mask; });
      if (mask && (group & ~mask)) {
        describe(warp.threads[__builtin_ctz(group & ~mask)],
                 "it called a warp function with a mask that leaves its own lane out", "");
        return false;
      }
      if (!(mask & warp.alive & ~group)) released |= group;
      waiting &= ~group;
    }
    if (!released) return false;
    memcpy(warp.values, warp.offered, sizeof warp.values);
    for (Lanes absent = ~released; absent; absent &= absent - 1)
      warp.values[__builtin_ctz(absent)] = UNDEFINED;
    warp.nonzero = lanes_where([&](unsigned i) { return warp.values[i] != 0; });
    warp.at_collective &= ~released;
    warp.released = warp.runnable = released;
    return true;
  }

  // Every living thread waits: at the barrier, if the kernel is right.
  Thread* release_barrier() {
    Warp* first = nullptr;
    for (Warp* warp = warps_; warp < warps_ + warp_count_; warp++) {
      if (warp->at_collective) {
        describe(warp->threads[__builtin_ctz(warp->at_collective)],
                 "deadlock: it waits in a warp function for a lane of its mask that never calls "
                 "it with the same mask", "");
        return &host;
      }
      warp->runnable = warp->at_barrier;
      warp->at_barrier = 0;
      if (warp->runnable && !first) first = warp;
    }
    votes = votes_cast;
    votes_cast = 0;
    return first ? take_runnable(*first) : &host;
  }

  void describe(const Thread& thread, const char* fault, const char* detail) {
    snprintf(fault_, sizeof fault_, "block (%u, %u, %u), thread (%u, %u, %u): %s%s", index.x,
             index.y, index.z, thread.index.x, thread.index.y, thread.index.z, fault, detail);
  }

  unsigned thread_count_, warp_count_, turn_;
  Mapping stacks_;
  char fault_[512];
  Warp warps_[MAX_THREADS / WARP_SIZE];
  Thread threads_[MAX_THREADS];
  alignas(1024) char shared_[MAX_DYNAMIC_SHARED];
};

}  // namespace

// Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* simt_launch(const Launch* launch) {
#ifdef SIMT_ASAN
  // The sanitizer guards static variables but not thread-local ones, so `__shared__` is static
  // and launches take turns.
  static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
  static Runner runner;
  static __thread char message[512];
  pthread_mutex_lock(&turn);
  const char* fault = runner.run(*launch);
  if (fault) fault = strcpy(message, fault);
  pthread_mutex_unlock(&turn);
  return fault;
#else
  static thread_local Runner runner;
  return runner.run(*launch);
#endif
}

}  // namespace simt
