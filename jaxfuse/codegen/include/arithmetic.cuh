// Sums, products, comparisons, extrema and signs.
#pragma once
#include "convert.cuh"

namespace jf {

// ---- integers, which wrap around ----

template <class T> JF_INLINE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> JF_INLINE T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
// NVRTC 13 turns sums of narrow products into dp4a and dp2a, at times with the wrong bytes.
template <class T>
JF_INLINE T mul(T a, T b) { return T(ptx::opaque(Wrapping<T>(a) * Wrapping<T>(b))); }
template <class T> JF_INLINE T neg(T x) { return sub(T(0), x); }
template <class T> JF_INLINE T abs(T x) { return x < 0 ? neg(x) : x; }
template <class T> JF_INLINE T sign(T x) { return T(x > 0 ? 1 : x == 0 ? 0 : -1); }
template <class T> JF_INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> JF_INLINE T min(T a, T b) { return a < b ? a : b; }

// ---- float and double ----

template <class T>
JF_INLINE bool is_finite(T x) {
  return (bit_cast<Unsigned<T>>(x) & FormatOf<T>::magnitude) < FormatOf<T>::beyond;
}

// Equal operands may be zeros of either sign: the larger has the sign bit only if both do.
template <class T>
JF_INLINE T max_in_software(T a, T b) {
  const T tie = bit_cast<T>(bit_cast<Unsigned<T>>(a) & bit_cast<Unsigned<T>>(b));
  return a == b ? tie : a > b || a != a ? a : b;
}
template <class T>
JF_INLINE T min_in_software(T a, T b) {
  const T tie = bit_cast<T>(bit_cast<Unsigned<T>>(a) | bit_cast<Unsigned<T>>(b));
  return a == b ? tie : a < b || a != a ? a : b;
}

JF_INLINE float add(float a, float b) { return a + b; }
JF_INLINE float sub(float a, float b) { return a - b; }
JF_INLINE float mul(float a, float b) { return a * b; }
JF_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
JF_INLINE float neg(float x) { return -x; }
JF_INLINE float sign(float x) { return ::fabsf(x) > 0 ? ::copysignf(1.0f, x) : x; }
JF_INLINE float max(float a, float b) {
  return JF_ARCH >= 800 ? ptx::max(a, b) : max_in_software(a, b);
}
JF_INLINE float min(float a, float b) {
  return JF_ARCH >= 800 ? ptx::min(a, b) : min_in_software(a, b);
}

JF_INLINE double add(double a, double b) { return a + b; }
JF_INLINE double sub(double a, double b) { return a - b; }
JF_INLINE double mul(double a, double b) { return a * b; }
JF_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
JF_INLINE double neg(double x) { return -x; }
JF_INLINE double sign(double x) { return ::fabs(x) > 0 ? ::copysign(1.0, x) : x; }
JF_INLINE double max(double a, double b) { return max_in_software(a, b); }
JF_INLINE double min(double a, double b) { return min_in_software(a, b); }

JF_LIBRARY_UNARY(abs, fabs)
JF_LIBRARY_BINARY(copysign, copysign)

// ---- narrow floats ----

// A float has more than twice their digits, so rounding twice still rounds correctly.
JF_NARROW_BINARY(add, add)
JF_NARROW_BINARY(sub, sub)
JF_NARROW_BINARY(mul, mul)
JF_NARROW_BINARY(max, max)
JF_NARROW_BINARY(min, min)
JF_NARROW_UNARY(sign, sign)
template <class F>
JF_INLINE Narrow<F> neg(Narrow<F> x) { return {typename F::Bits(x.bits ^ F::sign)}; }
template <class F>
JF_INLINE Narrow<F> abs(Narrow<F> x) { return {typename F::Bits(x.bits & F::magnitude)}; }

// Where the hardware has 16-bit arithmetic, these overloads win and nothing is converted.
JF_INLINE f16 add(f16 a, f16 b) { return ptx::add(a, b); }
JF_INLINE f16 sub(f16 a, f16 b) { return ptx::sub(a, b); }
JF_INLINE f16 mul(f16 a, f16 b) { return ptx::mul(a, b); }
#if JF_ARCH >= 900
JF_INLINE bf16 add(bf16 a, bf16 b) { return ptx::add(a, b); }
JF_INLINE bf16 sub(bf16 a, bf16 b) { return ptx::sub(a, b); }
JF_INLINE bf16 mul(bf16 a, bf16 b) { return ptx::mul(a, b); }
#elif JF_ARCH >= 800
JF_INLINE bf16 add(bf16 a, bf16 b) { return ptx::fma(b, bf16{0x3f80 /* 1 */}, a); }
JF_INLINE bf16 sub(bf16 a, bf16 b) { return ptx::fma(b, bf16{0xbf80 /* -1 */}, a); }
JF_INLINE bf16 mul(bf16 a, bf16 b) { return ptx::fma(a, b, bf16{0x8000 /* -0 */}); }
#endif
#if JF_ARCH >= 800
JF_INLINE f16 max(f16 a, f16 b) { return ptx::max(a, b); }
JF_INLINE f16 min(f16 a, f16 b) { return ptx::min(a, b); }
JF_INLINE bf16 max(bf16 a, bf16 b) { return ptx::max(a, b); }
JF_INLINE bf16 min(bf16 a, bf16 b) { return ptx::min(a, b); }
#endif

// ---- complex numbers ----

template <class R>
JF_INLINE Complex<R> add(Complex<R> a, Complex<R> b) { return {a.re + b.re, a.im + b.im}; }
template <class R>
JF_INLINE Complex<R> sub(Complex<R> a, Complex<R> b) { return {a.re - b.re, a.im - b.im}; }
template <class R>
JF_INLINE Complex<R> mul(Complex<R> a, Complex<R> b) {
  return {fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re)};
}
template <class R> JF_INLINE Complex<R> neg(Complex<R> z) { return {-z.re, -z.im}; }
template <class R> JF_INLINE Complex<R> conj(Complex<R> z) { return {z.re, -z.im}; }
template <class R> JF_INLINE Complex<R> conj(R x) { return {x, R(0)}; }

// The factored real part does not cancel, and is zero on the diagonals even if the sum overflows.
template <class R>
JF_INLINE Complex<R> square(Complex<R> z) {
  const bool diagonal = abs(z.re) == abs(z.im) && is_finite(z.re);
  return {diagonal ? R(0) : (z.re - z.im) * (z.re + z.im), 2 * (z.re * z.im)};
}

// ---- comparisons ----

template <class T> JF_INLINE bool eq(T a, T b) { return a == b; }
template <class T> JF_INLINE bool lt(T a, T b) { return a < b; }
template <class T> JF_INLINE bool le(T a, T b) { return a <= b; }
template <class F> JF_INLINE bool eq(Narrow<F> a, Narrow<F> b) { return widen(a) == widen(b); }
template <class F> JF_INLINE bool lt(Narrow<F> a, Narrow<F> b) { return widen(a) < widen(b); }
template <class F> JF_INLINE bool le(Narrow<F> a, Narrow<F> b) { return widen(a) <= widen(b); }
template <class R>
JF_INLINE bool eq(Complex<R> a, Complex<R> b) { return a.re == b.re && a.im == b.im; }

JF_INLINE bool eq(f16 a, f16 b) { return ptx::eq(a, b); }
JF_INLINE bool lt(f16 a, f16 b) { return ptx::lt(a, b); }
JF_INLINE bool le(f16 a, f16 b) { return ptx::le(a, b); }
#if JF_ARCH >= 900
JF_INLINE bool eq(bf16 a, bf16 b) { return ptx::eq(a, b); }
JF_INLINE bool lt(bf16 a, bf16 b) { return ptx::lt(a, b); }
JF_INLINE bool le(bf16 a, bf16 b) { return ptx::le(a, b); }
#endif

template <class T> JF_INLINE bool ne(T a, T b) { return !eq(a, b); }
template <class T> JF_INLINE bool gt(T a, T b) { return lt(b, a); }
template <class T> JF_INLINE bool ge(T a, T b) { return le(b, a); }

// ---- built from the above, for every type ----

template <class T>
JF_INLINE T select(bool condition, T on_false, T on_true) { return condition ? on_true : on_false; }
template <class T> JF_INLINE T clamp(T low, T x, T high) { return min(max(low, x), high); }
template <class T> JF_INLINE T square(T x) { return mul(x, x); }
template <class T>
JF_INLINE T one_minus_square(T x) {
  const T one = convert<T>(1);
  return mul(add(one, x), sub(one, x));
}

}  // namespace jf
