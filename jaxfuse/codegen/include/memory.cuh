// Wide loads and stores.
#pragma once
#include "intrinsics.cuh"

namespace jf {

// N neighbouring elements, as the words that one access moves. They are unpacked only where they
// are used, so a load that runs ahead costs no wait and few registers.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
  using Word = typename UnsignedOfSize<(N * sizeof(T) < 4 ? 2 : sizeof(T) < 8 ? 4 : 8)>::Type;
  static constexpr int per_word = sizeof(Word) / sizeof(T);
  Word words[N / per_word];

  JF_INLINE T operator[](int i) const {
    return bit_cast<T>(Unsigned<T>(words[i / per_word] >> (i % per_word * 8 * sizeof(T))));
  }
};

template <class T, class... More>
JF_INLINE Pack<T, 1 + sizeof...(More)> pack(T first, More... more) {
  using Packed = Pack<T, 1 + sizeof...(More)>;
  const T elements[] = {first, more...};
  Packed packed{};
#pragma unroll
  for (int i = 0; i <= int(sizeof...(More)); ++i) {
    const typename Packed::Word bits = bit_cast<Unsigned<T>>(elements[i]);
    packed.words[i / Packed::per_word] |= bits << (i % Packed::per_word * 8 * sizeof(T));
  }
  return packed;
}

// The types that the compiler is sure to move in one instruction.
template <int Bytes> struct Carrier : UnsignedOfSize<Bytes> {};
template <> struct Carrier<8> { using Type = uint2; };
template <> struct Carrier<16> { using Type = uint4; };

template <int N, class T>
JF_INLINE Pack<T, N> load(const T* address) {
  using Moved = typename Carrier<N * sizeof(T)>::Type;
  return bit_cast<Pack<T, N>>(*reinterpret_cast<const Moved*>(address));
}

template <class T, int N>
JF_INLINE void store(T* address, Pack<T, N> packed) {
  using Moved = typename Carrier<N * sizeof(T)>::Type;
  *reinterpret_cast<Moved*>(address) = bit_cast<Moved>(packed);
}

// Which of `Count` ranges holds `x`, given where each starts. A binary search, unrolled.
template <int Count>
JF_INLINE int range_of(const unsigned* starts, unsigned x) {
  static_assert(Count <= 2048, "the steps below must reach the last range");
  int found = 0;
#pragma unroll
  for (int step = 1024; step > 0; step /= 2) {
    if (step < Count && found + step < Count && starts[found + step] <= x) found += step;
  }
  return found;
}

}  // namespace jf
