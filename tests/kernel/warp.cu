// One warp function for each value of `op`, called by the lanes in `mask`.
extern "C" __global__ void warp(int op, unsigned mask, int n, int width, const int* in, int* out) {
  int t = threadIdx.x, x = in[t], result = -1, all;
  if (!(mask >> t % 32 & 1)) return;
  switch (op) {
    case 0: result = __shfl_sync(mask, x, n, width); break;
    case 1: result = __shfl_up_sync(mask, (long long)x << 32, n, width) >> 32; break;
    case 2: result = __shfl_down_sync(mask, (double)x, n, width); break;
    case 3: result = __shfl_xor_sync(mask, (float)x, n, width); break;
    case 4: result = __ballot_sync(mask, x > 0); break;
    case 5: result = __any_sync(mask, x > 2); break;
    case 6: result = __all_sync(mask, x > -3); break;
    case 7: result = __match_any_sync(mask, x); break;
    case 8: result = __match_all_sync(mask, x, &all) * all; break;
    case 9: result = __reduce_add_sync(mask, x); break;
    case 10: result = __reduce_min_sync(mask, x); break;
    case 11: result = __reduce_max_sync(mask, (unsigned)x); break;
    case 12: result = __reduce_and_sync(mask, x); break;
    case 13: result = __reduce_or_sync(mask, x); break;
    case 14: result = __reduce_xor_sync(mask, x); break;
    case 15: result = __ballot_sync(__match_any_sync(mask, x), t & 1); break;
    case 16:
      if (x > 0) result = __activemask();
      else result = ~__activemask();
  }
  out[t] = result;
}
