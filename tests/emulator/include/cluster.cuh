// Host form of the thread block cluster primitives.
#pragma once

namespace jf {

inline void cluster_sync() { emulator::cluster_barrier(); }

inline unsigned cluster_rank() { return emulator::cluster_rank(); }

template <class T>
T* cluster_peer(T* shared_address, unsigned rank) {
  return static_cast<T*>(emulator::cluster_peer(shared_address, rank));
}

}  // namespace jf
