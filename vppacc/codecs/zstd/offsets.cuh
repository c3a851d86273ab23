// The three offsets that a sequence may repeat.
//
// They pass from sequence to sequence through a whole frame, which would make all decoding serial.
// So an offset may be a reference: "what this slot held at the start, less so much". A history made
// of such offsets says what some sequences do to any history, and two of them can be composed.

#include "../lanes.cuh"

constexpr u32 OFFSET_BITS = 28;
constexpr u32 REFERENCE = 1u << (OFFSET_BITS - 1);  // plain offsets are smaller

// Its low half counts down. A block has too few sequences to use that up.
__device__ inline u32 reference_to(u32 slot) { return REFERENCE | slot << 16 | 0xffff; }

struct History {
  u32 first, second, third;

  __device__ static History at_frame_start() { return {1, 4, 8}; }

  __device__ static History unchanged() {
    return {reference_to(0), reference_to(1), reference_to(2)};
  }

  // What one sequence does. Its own offset is then the first.
  __device__ static History changed_by(u32 offset_value, bool has_literals) {
    const History old = unchanged();
    if (offset_value > 3) return {min(offset_value - 3, REFERENCE - 1), old.first, old.second};
    const u32 slot = offset_value - has_literals;
    const u32 offset = slot == 3 ? old.first - 1 : reference_to(slot);
    return {offset, slot == 0 ? old.second : old.first, slot <= 1 ? old.third : old.second};
  }

  __device__ u32 resolve(u32 offset) const {
    const u32 held = offset & 2 << 16 ? third : offset & 1 << 16 ? second : first;
    return offset < REFERENCE ? offset : held - (~offset & 0xffff);
  }

  __device__ History then(const History& later) const {
    return {resolve(later.first), resolve(later.second), resolve(later.third)};
  }

  __device__ History of_lane(u32 other) const {
    return {__shfl_sync(ALL_LANES, first, other), __shfl_sync(ALL_LANES, second, other),
            __shfl_sync(ALL_LANES, third, other)};
  }
};

// What the changes of this lane and of those before it do together.
__device__ inline History running_history(History own) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const History before = own.of_lane(lane() - distance);
    if (lane() >= distance) own = before.then(own);
  }
  return own;
}
