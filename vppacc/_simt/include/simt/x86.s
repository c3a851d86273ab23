# Replacements for the x86-64 instructions that behave otherwise than a GPU's. assembly.py puts
# them into the compiler's output. That is built with -mno-red-zone, so the bytes just below the
# stack pointer are free to use here.

# The processor traps on a division by zero, and on the lowest integer over -1. A GPU gives some
# value for the first, and wraps around for the second. A division may change the flags.
.macro simt_divide instruction, size, divisor, quotient, remainder
  cmp\size $0, \divisor
  jne .Lsimt_nonzero\@
  mov \quotient, \remainder
  mov $-1, \quotient
  jmp .Lsimt_divided\@
.Lsimt_nonzero\@:
.ifc \instruction, idiv
  cmp\size $-1, \divisor
  jne .Lsimt_ordinary\@
  neg \quotient
  mov $0, \remainder
  jmp .Lsimt_divided\@
.Lsimt_ordinary\@:
.endif
  \instruction\size \divisor
.Lsimt_divided\@:
.endm

# This precedes a call of the library's 128-bit division, and turns a divisor of 0 into 1.
.macro simt_spare_wide_division
  mov %rdx, %rax
  or %rcx, %rax
  sete %al
  or %al, %dl
.endm

# The processor converts a float that does not fit to the lowest integer. A trial conversion looks
# for that result. The flags may be in use, so the test is made of instructions that leave them be.
.macro simt_convert instruction, source, target, trial, load, bits, saturate
  mov %rcx, -8(%rsp)
  \instruction \source, \trial
  bswap \trial
  lea -0x80(%rcx), \trial
  jrcxz .Lsimt_unfit\@
  mov -8(%rsp), %rcx
  \instruction \source, \target
  jmp .Lsimt_converted\@
.Lsimt_unfit\@:
  mov -8(%rsp), %rcx
  \load \source, \bits
  lea -8(%rsp), %rsp
  call \saturate
  lea 8(%rsp), %rsp
  mov %rcx, -16(%rsp)
  mov -8(%rsp), %rcx
  mov -16(%rsp), \target
.Lsimt_converted\@:
.endm

# The conversions of vectors have no branch. Each borrows a register, `spare`, which `whole` names
# at its full width. Where an operand of max or min is NaN, the one written first is the result.
.macro simt_convert_s source, target, spare, whole
  vmovups \whole, -64(%rsp)
  vmovups \source, \spare
  vmaxps .Lsimt_zeros(%rip), \spare, \target
  vminps .Lsimt_zeros(%rip), \spare, \spare
  vaddps \target, \spare, \spare  # the source, with zero for NaN
  # No float is 2^31 - 1. So the highest below it is converted, and up to 127 more are put to that.
  vminps .Lsimt_highest_floats(%rip), \spare, \target
  vsubps \target, \spare, \spare
  vmaxps .Lsimt_zeros(%rip), \spare, \spare
  vminps .Lsimt_rests(%rip), \spare, \spare
  vcvttps2dq \target, \target
  vcvttps2dq \spare, \spare
  vorps \spare, \target, \target
  vmovups -64(%rsp), \whole
.endm

.macro simt_convert_d source, target, spare, whole
  vmovups \whole, -64(%rsp)
  vmovupd .Lsimt_highest_doubles(%rip), \spare
  vminpd \source, \spare, \spare
  vcvttpd2dq \spare, \target
  vmovups -64(%rsp), \whole
.endm

# To 64-bit integers, only a float that is too high gives another result than on a GPU. `load` makes
# doubles of the source. These conversions belong to AVX-512, so there is a mask register to borrow.
.macro simt_convert_to_64 load, source, target, spare, whole
  vmovups \whole, -64(%rsp)
  kmovq %k1, -72(%rsp)
  \load \source, \spare
  vcmpge_oqpd .Lsimt_twos_to_63(%rip), \spare, %k1
  vcvttpd2qq \spare, \target
  vmovdqu64 .Lsimt_highest_longs(%rip), \target{%k1}
  kmovq -72(%rsp), %k1
  vmovups -64(%rsp), \whole
.endm

# Defines a function that takes the bits of a float that does not fit in %rcx, and leaves a GPU's
# result there. It changes no other register, and no flag.
.macro simt_saturation name, sign_bit, infinity, highest, for_nan
\name:
  pushf
  push %rax
  push %rdx
  movabs $\highest, %rdx
  btr $\sign_bit, %rcx
  adc $0, %rdx  # the highest integer plus one is the lowest
  movabs $\infinity, %rax
  cmp %rax, %rcx
  movabs $\for_nan, %rcx
  cmovbe %rdx, %rcx
  pop %rdx
  pop %rax
  popf
  ret
.endm

.section .rodata
.balign 64
.Lsimt_zeros: .zero 64
.Lsimt_highest_floats: .rept 16; .float 2147483520; .endr
.Lsimt_rests: .rept 16; .float 127; .endr
.Lsimt_highest_doubles: .rept 8; .double 2147483647; .endr
.Lsimt_twos_to_63: .rept 8; .double 9223372036854775808; .endr
.Lsimt_highest_longs: .rept 8; .quad 0x7FFFFFFFFFFFFFFF; .endr

.text
simt_saturation .Lsimt_s_to_32, 31, 0x7F800000, 0x7FFFFFFF, 0
simt_saturation .Lsimt_s_to_64, 31, 0x7F800000, 0x7FFFFFFFFFFFFFFF, 0x8000000000000000
simt_saturation .Lsimt_d_to_32, 63, 0x7FF0000000000000, 0x7FFFFFFF, 0x80000000
simt_saturation .Lsimt_d_to_64, 63, 0x7FF0000000000000, 0x7FFFFFFFFFFFFFFF, 0x8000000000000000
