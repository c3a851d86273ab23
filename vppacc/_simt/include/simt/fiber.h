// A stack of its own for each CUDA thread, and the switch between them.
#pragma once
#include <stddef.h>

#define SIMT_INLINE inline __attribute__((always_inline))

#ifdef SIMT_ASAN
extern "C" {
void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom, size_t* old_size);
}
#endif

namespace simt {

struct Stack {
  const void* bottom;
  size_t size;
};

struct Fiber {
  void* sp;  // `jump` relies on the order of these three
  void* pc;
  void* frame;
  Stack stack;
};

// Inlined, with every register declared lost: the compiler saves only what is live, and there is
// no `ret` for the processor to mispredict. A new fiber finds `from` and `to` as its arguments.
#if defined(__x86_64__)

constexpr size_t RETURN_ADDRESS_BYTES = 8;

SIMT_INLINE void jump(Fiber* from, Fiber* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, 0(%0)\n"
      "mov %%rax, 8(%0)\n"
      "mov %%rbp, 16(%0)\n"
      "mov 0(%1), %%rsp\n"
      "mov 16(%1), %%rbp\n"
      "jmp *8(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
#ifdef __APX_F__
        "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23",
        "r24", "r25", "r26", "r27", "r28", "r29", "r30", "r31",
#endif
        "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",
        "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
#ifdef __AVX512F__
        "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23",
        "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31",
        "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7",
#endif
        "st", "st(1)", "st(2)", "st(3)", "st(4)", "st(5)", "st(6)", "st(7)", "cc", "memory");
}

#elif defined(__aarch64__)

constexpr size_t RETURN_ADDRESS_BYTES = 0;

SIMT_INLINE void jump(Fiber* from, Fiber* to) {
  register Fiber* x0 asm("x0") = from;
  register Fiber* x1 asm("x1") = to;
  asm volatile(
      "mov x2, sp\n"
      "adr x16, 1f\n"
      "stp x2, x16, [x0]\n"
      "str x29, [x0, 16]\n"
      "ldp x2, x16, [x1]\n"
      "ldr x29, [x1, 16]\n"
      "mov sp, x2\n"
      "mov x30, xzr\n"
      "br x16\n"
      "1: hint 36"  // `bti j`, spelled so that every assembler takes it
      : "+r"(x0), "+r"(x1)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
        "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28",
        "x30", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12",
        "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25",
        "v26", "v27", "v28", "v29", "v30", "v31",
#ifdef __ARM_FEATURE_SVE
        "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7",
        "p8", "p9", "p10", "p11", "p12", "p13", "p14", "p15",
#endif
        "cc", "memory");
}

#else
#error "vppacc runs CUDA C++ on x86-64 and 64-bit Arm processors only"
#endif

// Makes the next switch to `fiber` call `start`, which must never return.
inline void prepare(Fiber& fiber, Stack stack, void (*start)(Fiber* from, Fiber* self)) {
  char* top = (char*)stack.bottom + stack.size;
  fiber = {top - RETURN_ADDRESS_BYTES, (void*)start, nullptr, stack};
}

// The first thing that a new fiber does.
SIMT_INLINE void arrive(Fiber& from) {
#ifdef SIMT_ASAN
  __sanitizer_finish_switch_fiber(nullptr, &from.stack.bottom, &from.stack.size);
#endif
}

// Suspends `from` until something switches back to it.
SIMT_INLINE void switch_fiber(Fiber& from, Fiber& to) {
#ifdef SIMT_ASAN
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack.bottom, to.stack.size);
  jump(&from, &to);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#else
  jump(&from, &to);
#endif
}

// Ends `from`.
[[noreturn]] SIMT_INLINE void leave_fiber(Fiber& from, Fiber& to) {
#ifdef SIMT_ASAN
  __sanitizer_start_switch_fiber(nullptr, to.stack.bottom, to.stack.size);
#endif
  jump(&from, &to);
  __builtin_unreachable();
}

}  // namespace simt
