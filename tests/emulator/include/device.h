// What CUDA C++ gives a kernel without any include, for g++. The runner defines the externs.
#pragma once

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Nothing else in a kernel is thread-local, so its library's TLS segment is exactly its static
// shared memory, which the runner can then poison and keep apart for each block.
#define __shared__ thread_local

struct uint3 { unsigned x, y, z; };
using dim3 = uint3;

#define EMULATOR_VECTORS(name, T)                                                  \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                               \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(float, float)
#undef EMULATOR_VECTORS

extern uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {

extern char* dynamic_shared;

bool runs_backwards();
void block_barrier();
void cluster_barrier();
void grid_barrier(unsigned blocks, unsigned* arrivals, unsigned expected);
unsigned cluster_rank();
void* cluster_peer(const void* shared_address, unsigned rank);
unsigned lane();
// Waits for the lanes in `mask`, and returns the word that lane `source` offered.
unsigned exchange(unsigned mask, unsigned word, unsigned source);

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  static_assert(sizeof(T) == 4, "the emulator shuffles 32-bit words");
  return __builtin_bit_cast(T, exchange(mask, __builtin_bit_cast(unsigned, value), source));
}

// A kernel with its parameter types erased.
struct Entry {
  void (*run)(void** pointers);
  unsigned long pointers;
};

template <unsigned long... I> struct Indices {};

template <class... P, unsigned long... I>
void spread(void (*kernel)(P...), void** pointers, Indices<I...>) {
  if constexpr (sizeof...(P) == 1 && (__is_class(P) && ...)) {
    kernel(*reinterpret_cast<P*>(pointers)...);
  } else {
    kernel(static_cast<P>(pointers[I])...);
  }
}

template <class... P>
void call(void (*kernel)(P...), void** pointers) {
  spread(kernel, pointers, Indices<__integer_pack(sizeof...(P))...>{});
}

template <class... P>
constexpr unsigned long count_pointers(void (*)(P...)) {
  return (0 + ... + sizeof(P)) / sizeof(void*);
}

}  // namespace emulator

#define EMULATOR_ENTRY(kernel)                                                        \
  extern "C" __attribute__((visibility("default"))) const emulator::Entry emulator_entry = { \
      [](void** pointers) { emulator::call(kernel, pointers); }, emulator::count_pointers(kernel)};

#define __syncthreads() emulator::block_barrier()

inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0, emulator::lane()); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  unsigned self = emulator::lane(), source = self ^ flip;
  return emulator::shuffle(mask, value, source <= (self | (width - 1)) ? source : self);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  unsigned self = emulator::lane(), source = self + delta;
  return emulator::shuffle(mask, value, source <= (self | (width - 1)) ? source : self);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
