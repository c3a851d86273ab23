// All that a kernel can use of this header is in simt/cuda.h, which precedes every source.
