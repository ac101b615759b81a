// Stores of a small record for each thread, such as a 3 x 3 matrix. Stored directly, every access
// would fill parts of many sectors, so a warp first lays its records out in shared memory.
#pragma once
#include "types.cuh"

namespace jf {

constexpr int stage_bytes = 2048;

// One array for all the records of a kernel, in blocks of up to eight warps.
JF_INLINE uint4* stage_of_warp() {
  __shared__ uint4 stages[8][stage_bytes / sizeof(uint4)];
  return stages[threadIdx.x / 32];
}

// Every thread of the warp must call it, each with the address that follows its neighbour's record.
template <class T, class... More>
JF_INLINE void store_record(T* address, T first, More... more) {
  constexpr int count = 1 + sizeof...(More), bytes = count * sizeof(T);
  constexpr int at_once = 32 * bytes <= stage_bytes ? 32 : 16 * bytes <= stage_bytes ? 16 : 8;
  constexpr int words = at_once * bytes / sizeof(uint4);
  static_assert(at_once * bytes <= stage_bytes && at_once * bytes % sizeof(uint4) == 0);
  const T fields[] = {first, more...};
  const int lane = threadIdx.x % 32;
  uint4* const stage = stage_of_warp();
  uint4* const target = reinterpret_cast<uint4*>(address - lane * count);
#pragma unroll
  for (int round = 0; round < 32 / at_once; ++round) {
    if (lane / at_once == round) {
      T* const own = reinterpret_cast<T*>(stage) + lane % at_once * count;
#pragma unroll
      for (int k = 0; k < count; ++k) own[k] = fields[k];
    }
    __syncwarp();
#pragma unroll
    for (int start = 0; start < words; start += 32) {
      if (start + lane < words) target[round * words + start + lane] = stage[start + lane];
    }
    __syncwarp();
  }
}

}  // namespace jf
