typedef unsigned long long uint64_t;  // as many sources for NVRTC do

static_assert(sizeof(uint4) == 16 && alignof(uint4) == 16 && alignof(double4) == 16, "");
static_assert(sizeof(float3) == 12 && alignof(float3) == 4 && alignof(float2) == 8, "");
static_assert(alignof(uchar4) == 4 && alignof(short4) == 8 && alignof(char2) == 2, "");

extern "C" __global__ void intrinsics(const uint4* in, unsigned* out, float x, float4* floats) {
  uint4 v = __ldcs(in);
  unsigned a = v.x, b = __ldg(&in->y), c = v.z;
  unsigned results[] = {
      (unsigned)__popc(a), (unsigned)__clz(a), (unsigned)__ffs(a), __brev(a), __umulhi(a, b),
      __byte_perm(a, b, c & 0x7777), __funnelshift_l(a, b, c), __funnelshift_r(a, b, c),
      __funnelshift_lc(a, b, c % 64), __funnelshift_rc(a, b, c % 64), __vcmpeq4(a, b),
      (unsigned)__ffsll((uint64_t)a << 32), min(a, b), __usad(a, b, c), __umul24(a, b),
      __fns(a, 0, 2), (unsigned)__float2int_rn(x), __float2uint_rz(x)};
  memcpy(out, results, sizeof results);
  __stcs(floats, make_float4(sqrt(abs(x)), __expf(x / 1e10f), __saturatef(x), rsqrtf(1 + x * x)));
}
