// Combines a value across all the threads of a cluster.
#pragma once
#include "cluster.cuh"
#include "reduce.cuh"

namespace jf {

// Each block sends its total to all the others. Nothing is read from another block, so a block may
// leave as soon as it is past the barrier. Each `Site` is passed only once, so one barrier does.
// Every block must have started by then: the kernel calls `cluster_sync` before the first site.
template <int Blocks, int Block, int Site, class T, class Combine>
JF_INLINE T across_cluster(T value, Combine combine) {
  __shared__ T of_block[Blocks];
  value = across_threads<Block, 1, Block>(value, combine);
  if (threadIdx.x < Blocks) *cluster_peer(of_block + cluster_rank(), threadIdx.x) = value;
  cluster_sync();
  return in_order<Blocks, 1>(of_block, combine);
}

// Each block of a team has its own copy of a shared array, so a writer sends its value to all.
template <int Blocks, class T, class Value>
JF_INLINE void store_in_cluster(T* address, Value value) {
#pragma unroll
  for (int rank = 0; rank < Blocks; ++rank) {
    *reinterpret_cast<Value*>(cluster_peer(address, rank)) = value;
  }
}

}  // namespace jf
