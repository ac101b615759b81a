// The Threefry-2x32 block cipher with 20 rounds, which is JAX's default generator.
#pragma once
#include "intrinsics.cuh"

namespace jf {

// Shifts, xors and additions share one half-rate pipe, which bounds the cipher. As multiply-adds
// the additions go to another. The factor is 1 in every generated kernel, which ptxas cannot know.
JF_INLINE u32 add_on_multiplier(u32 a, u32 b) { return a * gridDim.z + b; }

template <int... Rotations>
JF_INLINE void threefry_rounds(u32& x0, u32& x1) {
  ((x0 = add_on_multiplier(x1, x0), x1 = __funnelshift_l(x1, x1, Rotations) ^ x0), ...);
}

// The key and the result hold word 0 in their low half, as a u32[2] does in memory.
// The counter is a number, whose high half is word 0.
JF_INLINE u64 threefry(u64 key, u64 counter) {
  const u32 k0 = u32(key), k1 = u32(key >> 32);
  const u32 schedule[3] = {k0, k1, k0 ^ k1 ^ 0x1bd11bdau};
  u32 x0 = u32(counter >> 32) + k0, x1 = u32(counter) + k1;
#pragma unroll
  for (u32 group = 1; group <= 5; ++group) {
    if (group % 2) threefry_rounds<13, 15, 26, 6>(x0, x1);
    else threefry_rounds<17, 29, 16, 24>(x0, x1);
    x0 = add_on_multiplier(x0, schedule[group % 3]);
    x1 = add_on_multiplier(x1, schedule[(group + 1) % 3] + group);
  }
  return u64(x1) << 32 | x0;
}

}  // namespace jf
