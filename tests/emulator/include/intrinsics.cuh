// Host forms of jaxfuse/codegen/include/intrinsics.cuh, and the CUDA built-ins that the ops call.
// The approximations are as exact as the host's, but flush subnormals where the hardware does.
#pragma once
#include "types.cuh"

#ifndef JF_ARCH
#define JF_ARCH 900
#endif

// Declared here because <cmath> takes g++ longer to read than a kernel does.
extern "C" {
#define JF_UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define JF_BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
JF_UNARY(fabs) JF_UNARY(floor) JF_UNARY(ceil) JF_UNARY(round) JF_UNARY(rint) JF_UNARY(trunc)
JF_UNARY(sqrt) JF_UNARY(cbrt) JF_UNARY(exp) JF_UNARY(exp2) JF_UNARY(expm1)
JF_UNARY(log) JF_UNARY(log2) JF_UNARY(log1p) JF_UNARY(erf) JF_UNARY(erfc) JF_UNARY(lgamma)
JF_UNARY(sin) JF_UNARY(cos) JF_UNARY(tan) JF_UNARY(asin) JF_UNARY(acos) JF_UNARY(atan)
JF_UNARY(sinh) JF_UNARY(cosh) JF_UNARY(tanh) JF_UNARY(asinh) JF_UNARY(acosh) JF_UNARY(atanh)
JF_BINARY(copysign) JF_BINARY(fmax) JF_BINARY(fmin) JF_BINARY(fmod)
JF_BINARY(pow) JF_BINARY(atan2) JF_BINARY(hypot)
#undef JF_BINARY
#undef JF_UNARY
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double ldexp(double, int) noexcept;
int ilogb(double) noexcept;
void sincos(double, double*, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
}

// ---- CUDA's own functions. Macros rename those that a newer C library may declare too. ----

#define rsqrt emulated_rsqrt
#define rsqrtf emulated_rsqrtf
inline double emulated_rsqrt(double x) { return 1 / sqrt(x); }
inline float emulated_rsqrtf(float x) { return float(1 / sqrt(double(x))); }

// Newton's method: on erf in the middle, and on log(erfc) in the tails.
inline double erfinv(double x) {
  const double size = fabs(x);
  if (!(size < 1)) return size == 1 ? x * __builtin_inf() : __builtin_nan("");
  double y = size < 0.5 ? size : sqrt(-log(1 - size));
  for (int step = 0; step < 8; ++step) {
    const double excess = size < 0.5 ? erf(y) - size : erfc(y) * log((1 - size) / erfc(y));
    y -= excess * 0.88622692545275801 * exp(y * y);
  }
  return copysign(y, x);
}

// The compiler's built-in would call into libgcc, which kernels are not linked with.
inline int __popcll(jf::u64 x) { return x ? 1 + __popcll(x & (x - 1)) : 0; }
inline int __popc(jf::u32 x) { return __popcll(x); }
inline int __clz(jf::i32 x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(jf::i64 x) { return x ? __builtin_clzll(x) : 64; }
inline jf::i32 __mulhi(jf::i32 a, jf::i32 b) { return jf::i32(jf::i64(a) * b >> 32); }
inline jf::u32 __umulhi(jf::u32 a, jf::u32 b) { return jf::u32(jf::u64(a) * b >> 32); }
inline jf::i64 __mul64hi(jf::i64 a, jf::i64 b) { return jf::i64(__int128_t(a) * b >> 64); }
inline jf::u64 __umul64hi(jf::u64 a, jf::u64 b) { return jf::u64(__uint128_t(a) * b >> 64); }
inline jf::u32 __funnelshift_l(jf::u32 low, jf::u32 high, jf::u32 count) {
  return jf::u32((jf::u64(high) << 32 | low) << (count & 31) >> 32);
}

// As in PTX, NaN gives the top bit alone unless both types have 32 bits.
template <class To, class From>
inline To emulated_truncate(From x) {
  constexpr To top = To(jf::Unsigned<To>(1) << (8 * sizeof(To) - 1));
  constexpr To lowest = jf::is_signed<To> ? top : 0, highest = ~lowest;
  if (x != x) return sizeof(To) == 4 && sizeof(From) == 4 ? 0 : top;
  return x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
}
inline jf::i32 __float2int_rz(float x) { return emulated_truncate<jf::i32>(x); }
inline jf::u32 __float2uint_rz(float x) { return emulated_truncate<jf::u32>(x); }
inline jf::i64 __float2ll_rz(float x) { return emulated_truncate<jf::i64>(x); }
inline jf::u64 __float2ull_rz(float x) { return emulated_truncate<jf::u64>(x); }
inline jf::i32 __double2int_rz(double x) { return emulated_truncate<jf::i32>(x); }
inline jf::u32 __double2uint_rz(double x) { return emulated_truncate<jf::u32>(x); }
inline jf::i64 __double2ll_rz(double x) { return emulated_truncate<jf::i64>(x); }
inline jf::u64 __double2ull_rz(double x) { return emulated_truncate<jf::u64>(x); }

// ---- the PTX ----

namespace jf::ptx {

// Reads a byte, so that an address outside its buffer is caught like any other.
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

inline void wait_for_predecessors() {}

template <class T> inline T opaque(T x) { return x; }

inline float flush(float x) { return ::fabsf(x) < 0x1p-126f ? ::copysignf(0, x) : x; }

inline float rcp_ftz(float x) { return flush(1 / flush(x)); }
inline float rsqrt_ftz(float x) { return ::rsqrtf(flush(x)); }
inline float sqrt_ftz(float x) { return ::sqrtf(flush(x)); }
inline float ex2_ftz(float x) { return flush(::exp2f(x)); }
inline float lg2_ftz(float x) { return ::log2f(flush(x)); }
inline float tanh(float x) { return ::tanhf(x); }
inline float sqrt(float x) { return ::sqrtf(x); }
inline float lg2(float x) { return ::log2f(x); }

inline float choose(bool condition, float yes, float no) { return condition ? yes : no; }

inline float max(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a > b || (a == b && __builtin_signbit(b)) ? a : b;
}
inline float min(float a, float b) { return -max(-a, -b); }

// Narrow floats are coded by arithmetic on their values, sharing nothing with convert.cuh.
template <class F>
inline float decode(Narrow<F> x) {
  const int code = x.bits & F::magnitude, field = code >> F::mantissa, scale = field ? field : 1;
  double size = ::ldexp(code - ((scale - 1) << F::mantissa), scale - F::bias - F::mantissa);
  if (code >= F::beyond) {
    size = code == F::beyond && code != F::magnitude ? __builtin_inf() : __builtin_nan("");
  }
  return float(x.bits & F::sign ? -size : size);
}

template <class T>
inline T encode(double x, int largest = FormatOf<T>::beyond) {
  using F = FormatOf<T>;
  if (x != x) return {F::magnitude};
  const double size = ::fmin(::fabs(x), 0x1p200);
  const int power = ::ilogb(::fmax(size, ::ldexp(1, 1 - F::bias)));
  const int code = int(::rint(::ldexp(size, F::mantissa - power))) +
                   ((power + F::bias - 1) << F::mantissa);
  const int sign = __builtin_signbit(x) ? F::sign : 0;
  return {typename F::Bits(sign | (code < largest ? code : largest))};
}

template <class T> inline T add(T a, T b) { return encode<T>(double(decode(a)) + decode(b)); }
template <class T> inline T sub(T a, T b) { return encode<T>(double(decode(a)) - decode(b)); }
template <class T> inline T mul(T a, T b) { return encode<T>(double(decode(a)) * decode(b)); }
template <class T> inline T max(T a, T b) { return encode<T>(max(decode(a), decode(b))); }
template <class T> inline T min(T a, T b) { return encode<T>(min(decode(a), decode(b))); }
template <class T> inline bool eq(T a, T b) { return decode(a) == decode(b); }
template <class T> inline bool lt(T a, T b) { return decode(a) < decode(b); }
template <class T> inline bool le(T a, T b) { return decode(a) <= decode(b); }
inline bf16 fma(bf16 a, bf16 b, bf16 c) {
  return encode<bf16>(double(decode(a)) * decode(b) + decode(c));
}

inline float to_float(f16 x) { return decode(x); }
inline f16 to_f16(float x) { return encode<f16>(x); }
inline f16 to_f16(e4m3 x) { return encode<f16>(decode(x)); }
inline bf16 to_bf16(float x) { return encode<bf16>(x); }
inline e4m3 to_e4m3_saturating(float x) { return encode<e4m3>(x, FormatOf<e4m3>::beyond - 1); }
inline e5m2 to_e5m2_saturating(float x) { return encode<e5m2>(x, FormatOf<e5m2>::beyond - 1); }

}  // namespace jf::ptx
