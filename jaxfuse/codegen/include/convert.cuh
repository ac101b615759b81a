// Casts between all dtypes, as XLA defines them.
#pragma once
#include "intrinsics.cuh"

namespace jf {

// ---- narrow floats to float, which is exact ----

JF_INLINE float widen(f16 x) { return ptx::to_float(x); }
JF_INLINE float widen(bf16 x) { return bit_cast<float>(u32(x.bits) << 16); }
JF_INLINE float widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
JF_INLINE float widen(e4m3 x) {
  if (JF_ARCH >= 890) return widen(ptx::to_f16(x));
  // The same fields in an f16 read 2^8 too small, subnormals included.
  const u32 magnitude = x.bits & 0x7f;
  const u32 fields = magnitude == 0x7f ? 0x7fff : magnitude << 7;
  return widen(f16{u16((x.bits & 0x80) << 8 | fields)}) * 256.0f;
}

// ---- float to narrow floats: ties go to even, and overflow gives infinity, or NaN in e4m3 ----

template <class T>
JF_INLINE T round_in_software(float x) {
  using F = FormatOf<T>;
  constexpr int dropped = 23 - F::mantissa;
  constexpr u32 rebias = u32(127 - F::bias) << 23;
  const u32 magnitude = bit_cast<u32>(::fabsf(x));
  const u32 nudge = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  u32 code = (magnitude - rebias + nudge) >> dropped;
  if (rebias != 0 && magnitude < rebias + (1u << 23)) {
    // Adding a number whose ulp is the target's least subnormal makes the adder do the rounding.
    constexpr u32 anchor = rebias + (u32(dropped + 1) << 23);
    code = bit_cast<u32>(::fabsf(x) + bit_cast<float>(anchor)) - anchor;
  }
  if (code > F::beyond) code = F::beyond;
  if (x != x) code = F::magnitude;
  return {typename F::Bits(code | (bit_cast<i32>(x) < 0 ? F::sign : 0))};
}

template <class T>
JF_INLINE T round_to(float x) {
  if constexpr (is_same<T, f16>) {
    return ptx::to_f16(x);
  } else if constexpr (is_same<T, bf16> && JF_ARCH >= 800) {
    return ptx::to_bf16(x);
  } else if constexpr (is_same<T, e4m3> && JF_ARCH >= 890) {
    return ptx::to_e4m3_saturating(::fabsf(x) > 464.0f ? bit_cast<float>(0x7fffffff) : x);
  } else if constexpr (is_same<T, e5m2> && JF_ARCH >= 890) {
    return {u8(ptx::to_e5m2_saturating(x).bits + (::fabsf(x) >= 61440.0f))};
  } else {
    return round_in_software<T>(x);
  }
}

// An inexact result gets an odd last bit, so that rounding it again is like rounding once.
JF_INLINE float round_to_odd(double x) {
  const float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return bit_cast<float>((bit_cast<u32>(nearest) - (::fabs(double(nearest)) > ::fabs(x))) | 1);
}

// ---- floats to integers: toward zero, saturating, NaN to 0 ----

template <class To, class From>
JF_INLINE To truncate_to(From x) {
  // The hardware saturates, but maps NaN to 0 only when both sides have 32 bits.
  if constexpr (sizeof(To) < 4) {
    constexpr i32 highest = (1 << (8 * sizeof(To) - is_signed<To>)) - 1;
    constexpr i32 lowest = is_signed<To> ? -highest - 1 : 0;
    const i32 wide = truncate_to<i32>(x);
    return To(wide < lowest ? lowest : wide > highest ? highest : wide);
  } else if constexpr (is_same<From, float> && sizeof(To) == 4) {
    return is_signed<To> ? To(__float2int_rz(x)) : To(__float2uint_rz(x));
  } else if constexpr (is_same<From, float>) {
    return x != x ? 0 : is_signed<To> ? To(__float2ll_rz(x)) : To(__float2ull_rz(x));
  } else if constexpr (sizeof(To) == 4) {
    return x != x ? 0 : is_signed<To> ? To(__double2int_rz(x)) : To(__double2uint_rz(x));
  } else {
    return x != x ? 0 : is_signed<To> ? To(__double2ll_rz(x)) : To(__double2ull_rz(x));
  }
}

template <class T> constexpr bool is_wide_float = is_same<T, float> || is_same<T, double>;

template <class To, class From>
JF_INLINE To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_complex<To>) {
    using R = decltype(To::re);
    if constexpr (is_complex<From>) return {R(x.re), R(x.im)};
    else return {convert<R>(x), R(0)};
  } else if constexpr (is_complex<From>) {
    return convert<To>(x.re);
  } else if constexpr (is_narrow<From>) {
    return convert<To>(widen(x));
  } else if constexpr (is_narrow<To>) {
    // XLA reaches bf16 by way of float, and rounds a double to the others only once.
    constexpr bool once = is_same<From, double> && !is_same<To, bf16>;
    if constexpr (once) return round_to<To>(round_to_odd(x));
    else return round_to<To>(float(x));
  } else if constexpr (is_same<To, bool>) {
    return x != 0;
  } else if constexpr (is_wide_float<From> && !is_wide_float<To>) {
    return truncate_to<To>(x);
  } else {
    return To(x);
  }
}

}  // namespace jf

// Overloads for narrow floats that compute in float and round once.
#define JF_NARROW_UNARY(name, function)             \
  template <class F>                                \
  JF_INLINE Narrow<F> name(Narrow<F> x) {           \
    return round_to<Narrow<F>>(function(widen(x))); \
  }
#define JF_NARROW_BINARY(name, function)                      \
  template <class F>                                          \
  JF_INLINE Narrow<F> name(Narrow<F> a, Narrow<F> b) {        \
    return round_to<Narrow<F>>(function(widen(a), widen(b))); \
  }

// Overloads for float and double that call CUDA's math library.
#define JF_LIBRARY_UNARY(name, function)                     \
  JF_INLINE float name(float x) { return ::function##f(x); } \
  JF_INLINE double name(double x) { return ::function(x); }
#define JF_LIBRARY_BINARY(name, function)                                \
  JF_INLINE float name(float a, float b) { return ::function##f(a, b); } \
  JF_INLINE double name(double a, double b) { return ::function(a, b); }
