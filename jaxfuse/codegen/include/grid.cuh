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
    arrive(arrivals, expected);
    wait(arrivals, expected);
  }

  // The two halves of another barrier, between the reads of an array and the next writes to it.
  // There is work between them, so the wait is seldom long.
  JF_INLINE void done_reading() { arrive(arrivals + kReaders, readers); }
  JF_INLINE void wait_for_readers() { wait(arrivals + kReaders, readers); }

 private:
  static constexpr int kReaders = 16;  // their counter is in another sector

  static JF_INLINE void arrive(u32* counter, u32& target) {
    target += Blocks;
    __syncthreads();
    if (threadIdx.x == 0) {
      const u64 address = __cvta_generic_to_global(counter);
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
    }
  }

  // A counter only grows, and may wrap. A faster block may have added to it again.
  static JF_INLINE void wait(const u32* counter, u32 target) {
    if (threadIdx.x == 0) {
      const u64 address = __cvta_generic_to_global(counter);
      u32 count;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(address) : "memory");
      } while (static_cast<i32>(count - target) < 0);
    }
    __syncthreads();
  }

  u32* arrivals;
  u32 expected = 0, readers = 0;
};

}  // namespace jf
