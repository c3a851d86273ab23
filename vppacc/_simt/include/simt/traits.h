// The little of <type_traits> that is needed. Like NVRTC, the prelude includes no library header:
// a kernel may define `uint64_t` for itself, and it compiles several times faster.
#pragma once
#include "fiber.h"

namespace simt {

template <class T> struct Identity { using type = T; };
template <class T> using Exactly = typename Identity<T>::type;  // takes no part in deduction

template <bool Condition, class T> struct Enable {};
template <class T> struct Enable<true, T> : Identity<T> {};
template <bool Condition, class T> using If = typename Enable<Condition, T>::type;

template <class T, class... Others> constexpr bool is_one_of = (__is_same(T, Others) || ...);

template <class To, class From> SIMT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace simt
