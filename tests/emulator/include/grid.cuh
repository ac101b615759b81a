// Host form of the barrier of a team of blocks.
#pragma once

namespace jf {

template <int Blocks>
struct GridBarrier {
  explicit GridBarrier(char* scratch)
      : arrivals(reinterpret_cast<unsigned*>(scratch + 128 * (blockIdx.x / Blocks))) {}

  // Inlined, so that the emulator can tell one call from another.
  __attribute__((always_inline)) void sync() {
    emulator::grid_barrier(Blocks, arrivals, expected += Blocks);
  }

  // The blocks meet as early as they may in one order of the threads, and as late in the other.
  __attribute__((always_inline)) void done_reading() {
    has_yet_to_meet = !emulator::runs_backwards();
    has_yet_to_meet ? __syncthreads() : sync();
  }

  __attribute__((always_inline)) void wait_for_readers() {
    has_yet_to_meet ? sync() : __syncthreads();
    has_yet_to_meet = false;
  }

 private:
  unsigned* arrivals;
  unsigned expected = 0;
  bool has_yet_to_meet = false;
};

}  // namespace jf
