// Host twin of the barrier of a team of blocks.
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

  void done_reading() {}
  __attribute__((always_inline)) void wait_for_readers() { sync(); }

 private:
  unsigned* arrivals;
  unsigned expected = 0;
};

}  // namespace jf
