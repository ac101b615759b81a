// Arrays that each thread has to itself, in global memory.
#pragma once
#include "types.cuh"

namespace jf {

// The thread's first element. Those of the block's other threads come before its second.
template <class T>
JF_INLINE T* own_scratch(char* scratch, u64 block_bytes, u64 offset) {
  return reinterpret_cast<T*>(scratch + blockIdx.x * block_bytes + offset) + threadIdx.x;
}

}  // namespace jf
