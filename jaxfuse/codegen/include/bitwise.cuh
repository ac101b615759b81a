// Ops on the bits of integers and booleans.
#pragma once
#include "intrinsics.cuh"

namespace jf {

template <class T> constexpr int width = 8 * sizeof(T);

template <class T> JF_INLINE T bit_and(T a, T b) { return T(a & b); }
template <class T> JF_INLINE T bit_or(T a, T b) { return T(a | b); }
template <class T> JF_INLINE T bit_xor(T a, T b) { return T(a ^ b); }
template <class T> JF_INLINE T bit_not(T x) { return T(~x); }
JF_INLINE bool bit_not(bool x) { return !x; }

// The count is read as unsigned, and one of the width or more shifts every bit out.
template <class T>
JF_INLINE T shift_left(T x, T count) {
  return Unsigned<T>(count) < width<T> ? T(Wrapping<T>(x) << count) : T(0);
}
template <class T>
JF_INLINE T shift_right_logical(T x, T count) {
  return Unsigned<T>(count) < width<T> ? T(Unsigned<T>(x) >> count) : T(0);
}
template <class T>
JF_INLINE T shift_right_arithmetic(T x, T count) {
  const int places = Unsigned<T>(count) < width<T> ? int(count) : width<T> - 1;
  if constexpr (sizeof(T) == 1) return T(i8(x) >> places);
  else if constexpr (sizeof(T) == 2) return T(i16(x) >> places);
  else if constexpr (sizeof(T) == 4) return T(i32(x) >> places);
  else return T(i64(x) >> places);
}

template <class T>
JF_INLINE T population_count(T x) {
  if constexpr (sizeof(T) == 8) return T(__popcll(u64(x)));
  else return T(__popc(Unsigned<T>(x)));
}
template <class T>
JF_INLINE T clz(T x) {
  if constexpr (sizeof(T) == 8) return T(__clzll(i64(x)));
  else return T(__clz(i32(Unsigned<T>(x))) - (32 - width<T>));
}

// The upper half of the full product.
template <class T> JF_INLINE T mulhi(T a, T b) { return T((u32(a) * u32(b)) >> width<T>); }
JF_INLINE i32 mulhi(i32 a, i32 b) { return __mulhi(a, b); }
JF_INLINE u32 mulhi(u32 a, u32 b) { return __umulhi(a, b); }
JF_INLINE i64 mulhi(i64 a, i64 b) { return __mul64hi(a, b); }
JF_INLINE u64 mulhi(u64 a, u64 b) { return __umul64hi(a, b); }

}  // namespace jf
