// Logs the device memory that a kernel touches. Kernels are built with -fsanitize=thread only to
// get a call for every load and store: this file stands in for that sanitizer's runtime.
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <vector>

namespace {

enum Access { READ, WRITE };
using Span = std::pair<uintptr_t, uintptr_t>;

// The engine runs one kernel at a time.
std::vector<Span> touched[2];
uintptr_t arena_base, arena_size;
bool misaligned;

inline void touch(Access access, const volatile void* address, size_t size, size_t alignment = 1) {
  uintptr_t start = uintptr_t(address);
  if (start - arena_base >= arena_size || !size) return;
  misaligned |= start % alignment;
  auto& log = touched[access];
  for (size_t i = log.size(), tries = 4; i-- && tries--;)  // most accesses extend a recent one
    if (log[i].first <= start && start <= log[i].second) {
      log[i].second = std::max(log[i].second, start + size);
      return;
    }
  log.push_back({start, start + size});
}

}  // namespace

extern "C" {

void footprint_begin(uintptr_t base, uintptr_t size) {
  arena_base = base;
  arena_size = size;
  misaligned = false;
  for (auto& log : touched) log.clear();
}

int footprint_misaligned() { return misaligned; }

// The last launch's reads or writes, sorted and merged.
size_t footprint_spans(Access access, Span** spans) {
  auto& log = touched[access];
  std::sort(log.begin(), log.end());
  size_t count = 0;
  for (Span span : log) {
    if (count && span.first <= log[count - 1].second)
      log[count - 1].second = std::max(log[count - 1].second, span.second);
    else
      log[count++] = span;
  }
  *spans = log.data();
  return count;
}

// GCC calls these only where the type is aligned to its size, or to 8 bytes if it is larger.
#define PLAIN_HOOKS(size)                                                      \
  void __tsan_read##size(void* p) { touch(READ, p, size, std::min(size, 8)); } \
  void __tsan_write##size(void* p) { touch(WRITE, p, size, std::min(size, 8)); }
PLAIN_HOOKS(1)
PLAIN_HOOKS(2)
PLAIN_HOOKS(4)
PLAIN_HOOKS(8)
PLAIN_HOOKS(16)
void __tsan_read_range(void* p, size_t size) { touch(READ, p, size); }
void __tsan_write_range(void* p, size_t size) { touch(WRITE, p, size); }

#define ATOMIC_HOOKS(bits, T)                                                                      \
  T __tsan_atomic##bits##_load(T* p) {                                                             \
    touch(READ, p, sizeof(T), sizeof(T));                                                          \
    return __atomic_load_n(p, __ATOMIC_SEQ_CST);                                                   \
  }                                                                                                \
  int __tsan_atomic##bits##_compare_exchange_strong(T* p, T* expected, T value) {                  \
    touch(WRITE, p, sizeof(T), sizeof(T));                                                         \
    return __atomic_compare_exchange_n(p, expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
  }
ATOMIC_HOOKS(8, uint8_t)
ATOMIC_HOOKS(16, uint16_t)
ATOMIC_HOOKS(32, uint32_t)
ATOMIC_HOOKS(64, uint64_t)

void* __wrap_memcpy(void* target, const void* source, size_t size) {
  touch(READ, source, size);
  touch(WRITE, target, size);
  return memcpy(target, source, size);
}
void* __wrap_memset(void* target, int value, size_t size) {
  touch(WRITE, target, size);
  return memset(target, value, size);
}

void __tsan_atomic_thread_fence() {}
void __tsan_vptr_update() {}
void __tsan_init() {}
}
