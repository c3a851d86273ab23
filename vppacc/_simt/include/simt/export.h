// What a kernel's library offers to Python.
#pragma once
#include "signature.h"
#include "thread.h"

namespace simt {

template <size_t... I> struct Indices {};
template <size_t N, size_t... I> struct Count : Count<N - 1, N - 1, I...> {};
template <size_t... I> struct Count<0, I...> : Indices<I...> {};

template <class T> struct Bytes {  // an argument needs no constructor
  alignas(T) char bytes[sizeof(T)];
  SIMT_INLINE explicit Bytes(const char* packed) { __builtin_memcpy(bytes, packed, sizeof(T)); }
  SIMT_INLINE T& value() { return *reinterpret_cast<T*>(bytes); }
};

template <size_t Index, class... A> constexpr size_t offset_of() {
  size_t sizes[] = {sizeof(A)...}, offset = 0;
  for (size_t i = 0; i < Index; i++) offset += sizes[i];
  return offset;
}

template <auto Kernel, class... A, size_t... I>
SIMT_INLINE void unpack(const char* packed, Indices<I...>) {
  Kernel(Bytes<A>(packed + offset_of<I, A...>()).value()...);
}

// Calls `Kernel` with arguments that lie end to end, unaligned.
template <auto Kernel, class... A> void call(const char* packed) {
  unpack<Kernel, A...>(packed, Count<sizeof...(A)>{});
}

template <size_t N> struct Export {
  Entry entry;
  Word parameter_count;
  Word parameters[N + 1];
};

template <auto Kernel, class... A> constexpr Export<sizeof...(A)> describe(void (*)(A...)) {
  return {run_threads<call<Kernel, A...>>, sizeof...(A), {Parameter<A>::code...}};
}

}  // namespace simt

#define SIMT_EXPORT(symbol, ...)                                        \
  extern "C" __attribute__((visibility("default"))) const auto symbol = \
      simt::describe<&__VA_ARGS__>(&__VA_ARGS__);
