// Combines a value across threads. The order is fixed, so every run gives the same bits, and every
// thread gets the same result.
#pragma once
#include "types.cuh"

namespace jf {

// The threads of this one's team, where the teams of a warp may go different ways.
template <int Threads>
JF_INLINE u32 team_mask() {
  return ((1u << Threads) - 1) << (threadIdx.x % 32 / Threads * Threads);
}

template <class T>
JF_INLINE T from_lane(T value, int distance, u32 mask) {
  if constexpr (sizeof(T) <= 4) {
    const u32 word = bit_cast<Unsigned<T>>(value);
    return bit_cast<T>(Unsigned<T>(__shfl_xor_sync(mask, word, distance)));
  } else {
    struct Halves { typename UnsignedOfSize<sizeof(T) / 2>::Type low, high; };
    const Halves halves = bit_cast<Halves>(value);
    return bit_cast<T>(
        Halves{from_lane(halves.low, distance, mask), from_lane(halves.high, distance, mask)});
  }
}

template <int From, int To, class T, class Combine>
JF_INLINE T butterfly(T value, Combine combine, u32 mask = ~0u) {
#pragma unroll
  for (int distance = From; distance < To; distance *= 2) {
    const T other = from_lane(value, distance, mask);
    // A complex product rounds otherwise with its factors swapped.
    const bool is_second = is_complex<T> && (threadIdx.x & distance);
    value = combine(is_second ? other : value, is_second ? value : other);
  }
  return value;
}

// The butterfly again, where each thread also keeps what comes from the lanes before its own. The
// compiler shares its shuffles with those of a plain one over the same value.
template <int From, int To, bool Reverse, class T, class Combine>
JF_INLINE T prefix(T value, T before, Combine combine, u32 mask) {
#pragma unroll
  for (int distance = From; distance < To; distance *= 2) {
    const T other = from_lane(value, distance, mask);
    if (bool(threadIdx.x & distance) != Reverse) before = combine(other, before);
    value = combine(value, other);
  }
  return before;
}

template <int Count, int Stride, class T, class Combine>
JF_INLINE T in_order(const T* values, Combine combine) {
  T total = values[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) total = combine(total, values[i * Stride]);
  return total;
}

// One array for all the exchanges of a type, as each ends on a barrier. Declared where it is used,
// there would be one for every call, and a few dozen would be more than a block may have.
template <class T, int Count>
JF_INLINE T* exchange() {
  __shared__ T values[Count];
  return values;
}

// Over groups of `Count` threads that lie `Stride` apart, in a block of `Block`. Both are powers
// of two, or `Stride` is 1 and `Count` is whole warps.
template <int Count, int Stride, int Block, class T, class Combine>
JF_INLINE T across_threads(T value, Combine combine) {
  constexpr int span = Count * Stride;
  value = butterfly<Stride, (span < 32 ? span : 32)>(value, combine);
  if constexpr (span > 32 && Stride == 1) {
    constexpr int warps = Count / 32;
    T* const of_warp = exchange<T, Block / 32>();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    const T* first = of_warp + threadIdx.x / Count * warps;
    if constexpr (warps > 4 && (warps & (warps - 1)) == 0) {
      value = butterfly<1, warps>(first[threadIdx.x % warps], combine);
    } else {
      value = in_order<warps, 1>(first, combine);
    }
    __syncthreads();
  } else if constexpr (span > 32) {
    constexpr int hop = Stride < 32 ? 32 : Stride;
    T* const of_thread = exchange<T, Block>();
    of_thread[threadIdx.x] = value;
    __syncthreads();
    const T* first = of_thread + threadIdx.x / span * span + threadIdx.x % hop;
    value = in_order<span / hop, hop>(first, combine);
    __syncthreads();
  }
  return value;
}

}  // namespace jf
