// Teams of several blocks, which wait for each other through a counter in global memory.
// The launch must be cooperative, so that all blocks run at once, and must zero the counters.
#pragma once
#include "types.cuh"

namespace jf {

template <int Blocks>
struct GridBarrier {
  // Each team's counter has a cache line to itself.
  JF_INLINE explicit GridBarrier(char* scratch)
      : arrivals(reinterpret_cast<u32*>(scratch + 128 * (blockIdx.x / Blocks))) {}

  // After it, each thread of the team sees what any of them wrote before it.
  JF_INLINE void sync() {
    expected += Blocks;
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address()) : "memory");
      // The counter only grows, and may wrap. A faster block may have added to it again.
      while (static_cast<i32>(arrived() - expected) < 0) {}
    }
    __syncthreads();
  }

 private:
  JF_INLINE u64 address() const { return __cvta_generic_to_global(arrivals); }

  JF_INLINE u32 arrived() const {
    u32 count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(address()) : "memory");
    return count;
  }

  u32* arrivals;
  u32 expected = 0;
};

}  // namespace jf
