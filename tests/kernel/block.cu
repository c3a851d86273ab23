// One pattern of cooperation for each value of `op`.
extern __shared__ __align__(16) unsigned char bytes[];

// Each block publishes its sum, and adds up what the blocks before it have published.
__device__ void scan(const int* in, int* out, volatile int* published) {
  static __shared__ int before;
  // Every extern __shared__ array starts at the same place
  extern __shared__ int sums[];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  sums[t] = in[i];
  for (int step = 1; step < blockDim.x; step *= 2) {
    __syncthreads();
    int other = t >= step ? sums[t - step] : 0;
    __syncthreads();
    sums[t] += other;
  }
  if (t == blockDim.x - 1) {
    while (blockIdx.x && published[blockIdx.x - 1] < 0) __nanosleep(20);
    before = blockIdx.x ? published[blockIdx.x - 1] : 0;
    __threadfence();
    published[blockIdx.x] = before + sums[t];
  }
  __syncthreads();
  out[i] = before + reinterpret_cast<int*>(bytes)[t];
}

// The first three warps spin, each in its own way, until the last thread speaks.
__device__ void spin(int* out) {
  __shared__ volatile int flag;
  int t = threadIdx.x;
  if (t == 0) flag = 0;
  __syncthreads();
  if (t < 32) while (!flag) __nanosleep(10);
  else if (t < 64) while (!__all_sync(~0u, flag)) {}
  else if (t < 96) while (!atomicAdd((int*)&flag, 0)) {}
  else if (t == blockDim.x - 1) flag = 7;
  if (t < 96) out[t] = flag;
}

__device__ void count(const int* in, int* out) {
  int x = in[blockIdx.x * blockDim.x + threadIdx.x];
  atomicAdd(out, x);
  atomicMin(out + 1, x);
  atomicMax_block(out + 2, blockIdx.x ? 0 : x);
  atomicXor(out + 3, x);
  atomicInc((unsigned*)out + 4, 99);
  atomicDec((unsigned*)out + 5, 99);
  for (int seen = 0, old; (old = atomicCAS(out + 6, seen, seen + 2)) != seen;) seen = old;
  atomicAdd((float*)out + 7, 0.5f);
  atomicAdd((unsigned long long*)(out + 8), 1ull << 32);
}

__global__ void block(int op, const int* in, int* out, int* scratch) {
  int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int i = b * blockDim.x * blockDim.y * blockDim.z + t;
  switch (op) {
    case 0: out[i] = i + __shfl_sync(__activemask(), 0, t); break;
    case 1: scan(in, out, scratch); break;
    case 2: spin(out); break;
    case 3: count(in, out); break;
    case 4:
      out[3 * t] = __syncthreads_count(in[t] > 0);
      out[3 * t + 1] = !!__syncthreads_or(in[t] > 8);
      out[3 * t + 2] = !!__syncthreads_and(in[t] > 0);
      break;
    case 5: scratch[i] = atomicAdd(out, 1); break;
  }
}
