// Thread block clusters, from sm_90: blocks that run together and see each other's shared memory.
#pragma once
#include "types.cuh"

namespace jf {

JF_INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
}

JF_INLINE unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

template <class T>
JF_INLINE T* cluster_peer(T* shared_address, unsigned rank) {
  T* peer;
  asm("mapa.u64 %0, %1, %2;" : "=l"(peer) : "l"(shared_address), "r"(rank));
  return peer;
}

}  // namespace jf
