// Describes a kernel's parameters as numbers, which signature.py reads. NVRTC compiles this too.
#ifndef SIMT_SIGNATURE_H  // NVRTC gets this as text, where `#pragma once` draws a warning
#define SIMT_SIGNATURE_H

namespace simt {

template <unsigned long long... Code> struct Signature {};

// Args type's kind is NumPy's letter for it; 'V' is any other, such as a struct.
template <class T, bool = __is_enum(T)> struct Kind { static const char value = 'V'; };
#define SIMT_KIND(T, letter) template <> struct Kind<T> { static const char value = letter; };
SIMT_KIND(bool, 'b')
SIMT_KIND(char, char(-1) < 0 ? 'i' : 'u')
SIMT_KIND(signed char, 'i')
SIMT_KIND(short, 'i')
SIMT_KIND(int, 'i')
SIMT_KIND(long, 'i')
SIMT_KIND(long long, 'i')
SIMT_KIND(unsigned char, 'u')
SIMT_KIND(unsigned short, 'u')
SIMT_KIND(unsigned, 'u')
SIMT_KIND(unsigned long, 'u')
SIMT_KIND(unsigned long long, 'u')
SIMT_KIND(float, 'f')
SIMT_KIND(double, 'f')
#undef SIMT_KIND
template <class T> struct Kind<T, true> : Kind<__underlying_type(T)> {};

// From the low end: a byte of kind, a byte of passing, 16 bits of alignment, and the size.
template <class T, class = char> struct Layout {  // void, or a type that is only declared
  static const unsigned long long code = 'V' | 1 << 16;
};
template <class T> struct Layout<T, decltype(char(sizeof(T)))> {
  static const unsigned long long code = Kind<T>::value | alignof(T) << 16 | sizeof(T) << 32;
};
template <> struct Layout<void> : Layout<void, void> {};

template <class T, int Passing> struct Passed {
  static const unsigned long long code = Layout<T>::code | Passing << 8;
};
template <class T> struct Parameter : Passed<T, 0> {};
template <class T> struct Parameter<const T*> : Passed<T, 1> {};
template <class T> struct Parameter<const volatile T*> : Passed<T, 1> {};
template <class T> struct Parameter<T*> : Passed<T, 2> {};
template <class T> struct Parameter<volatile T*> : Passed<T, 2> {};

template <class... Args>
__device__ Signature<Parameter<Args>::code...> signature_of(void (*)(Args...));

// Never launched: the mangled name of an instance spells the signature out.
template <class T> __global__ void probe() {}

}  // namespace simt
#endif
