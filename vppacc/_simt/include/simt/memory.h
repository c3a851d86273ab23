// Atomics, fences, and loads and stores with cache hints.
#pragma once
#include "thread.h"
#include "traits.h"

namespace simt {

// Really atomic, because launches on other compute units may share the memory.
template <class T, class Update> SIMT_INLINE T atomically(T* address, Update update) {
  poll();
  T old, updated;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do {
    updated = update(old);
  } while (!__atomic_compare_exchange(address, &old, &updated, false, __ATOMIC_ACQ_REL,
                                      __ATOMIC_ACQUIRE));
  return old;
}

// Converts to a pointer of any type; `extern __shared__` arrays are rewritten to use it.
struct DynamicShared {
  template <class T> operator T*() const { return static_cast<T*>(self->block->dynamic_shared); }
};

}  // namespace simt

#define SIMT_ATOMIC_IN_SCOPE(name, result)                                    \
  template <class T> SIMT_INLINE T name(T* address, simt::Exactly<T> value) { \
    return simt::atomically(address, [=](T old) { return T(result); });       \
  }
#define SIMT_ATOMIC(name, result)            \
  SIMT_ATOMIC_IN_SCOPE(name, result)         \
  SIMT_ATOMIC_IN_SCOPE(name##_block, result) \
  SIMT_ATOMIC_IN_SCOPE(name##_system, result)
SIMT_ATOMIC(atomicAdd, old + value)
SIMT_ATOMIC(atomicSub, old - value)
SIMT_ATOMIC(atomicExch, value)
SIMT_ATOMIC(atomicMin, value < old ? value : old)
SIMT_ATOMIC(atomicMax, value > old ? value : old)
SIMT_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
SIMT_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
SIMT_ATOMIC(atomicAnd, old & value)
SIMT_ATOMIC(atomicOr, old | value)
SIMT_ATOMIC(atomicXor, old ^ value)
#undef SIMT_ATOMIC
#undef SIMT_ATOMIC_IN_SCOPE

template <class T>
SIMT_INLINE T atomicCAS(T* address, simt::Exactly<T> expected, simt::Exactly<T> value) {
  return simt::atomically(address, [=](T old) { return old == expected ? value : old; });
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS

SIMT_INLINE void __threadfence_block() {
  simt::poll();
  asm volatile("" ::: "memory");  // a block's threads share one host thread
}
SIMT_INLINE void __threadfence() {
  simt::poll();
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
SIMT_INLINE void __threadfence_system() { __threadfence(); }

#define SIMT_LOAD(name) \
  template <class T> SIMT_INLINE T name(const T* address) { return *address; }
SIMT_LOAD(__ldg)
SIMT_LOAD(__ldca)
SIMT_LOAD(__ldcg)
SIMT_LOAD(__ldcs)
SIMT_LOAD(__ldlu)
#undef SIMT_LOAD

template <class T> SIMT_INLINE T __ldcv(const T* address) {
  __threadfence_block();
  return *address;
}

#define SIMT_STORE(name) \
  template <class T> SIMT_INLINE void name(T* address, simt::Exactly<T> value) { *address = value; }
SIMT_STORE(__stwb)
SIMT_STORE(__stcg)
SIMT_STORE(__stcs)
SIMT_STORE(__stwt)
#undef SIMT_STORE
