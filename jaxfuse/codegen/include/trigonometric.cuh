// Trigonometric and hyperbolic functions and their inverses. division.cuh explains fast_ forms.
#pragma once
#include "exponential.cuh"

namespace jf {

// ---- sine and cosine of a float ----

// Up to here, three pieces of pi / 2 leave the reduced angle enough digits.
constexpr float largest_fast_angle = 105000.0f;

// sin(x + quarter_turns * pi / 2). Only the last lines depend on quarter_turns, so the sine
// and cosine of one value share the rest.
JF_INLINE float sine_in_range(float x, u32 quarter_turns) {
  constexpr float anchor = 0x1.8p23f;  // adding it rounds to an integer, left in the low bits
  const float anchored = fma(x, 0.636619747f, anchor);
  const float k = anchored - anchor;
  // The reduced angle is r - excess. Dropping the excess would cost a third of an ulp.
  constexpr float first = 0x1.921fb4p0f, second = 0x1.4442dp-24f, third = 0x1.846988p-48f;
  const float coarse = fma(k, -first, x), correction = k * second;
  const float r = coarse - correction, r2 = r * r;
  const float excess = ((r - coarse) + correction) + fma(k, third, fma(k, second, -correction));
  const float sine = r - fma(r2 * r, horner(r2, 0.16666654f, -8.332117e-3f, 1.9509369e-4f), excess);
  const float bend = horner(r2, -0.5f, 0.041666646f, -1.3887258e-3f, 2.4426397e-5f);
  const float cosine = 1.0f + fma(r2, bend, r * excess);
  const u32 quadrant = bit_cast<u32>(anchored) + quarter_turns;
  const float size = ptx::choose(quadrant & 1, cosine, sine);
  return bit_cast<float>(bit_cast<u32>(size) ^ (quadrant << 30 & 0x80000000u));
}

JF_INLINE float fast_sin(float x, bool& ok) {
  ok &= abs(x) <= largest_fast_angle;
  return sine_in_range(x, 0);
}
JF_INLINE float fast_cos(float x, bool& ok) {
  ok &= abs(x) <= largest_fast_angle;
  return sine_in_range(x, 1);
}
JF_OUTLINE float sin(float x) {
  return abs(x) <= largest_fast_angle ? sine_in_range(x, 0) : ::sinf(x);
}
JF_OUTLINE float cos(float x) {
  return abs(x) <= largest_fast_angle ? sine_in_range(x, 1) : ::cosf(x);
}

// ---- the other real functions ----

JF_INLINE double sin(double x) { return ::sin(x); }
JF_INLINE double cos(double x) { return ::cos(x); }
JF_NARROW_UNARY(sin, sin)
JF_NARROW_UNARY(cos, cos)
JF_NARROW_BINARY(atan2, atan2)

template <class F>
JF_INLINE Narrow<F> fast_sin(Narrow<F> x, bool& ok) {
  return round_to<Narrow<F>>(fast_sin(widen(x), ok));
}
template <class F>
JF_INLINE Narrow<F> fast_cos(Narrow<F> x, bool& ok) {
  return round_to<Narrow<F>>(fast_cos(widen(x), ok));
}

#define JF_FROM_LIBRARY(name) JF_LIBRARY_UNARY(name, name) JF_NARROW_UNARY(name, name)
JF_FROM_LIBRARY(tan)
JF_FROM_LIBRARY(asin)
JF_FROM_LIBRARY(acos)
JF_FROM_LIBRARY(atan)
JF_FROM_LIBRARY(sinh)
JF_FROM_LIBRARY(cosh)
JF_FROM_LIBRARY(asinh)
JF_FROM_LIBRARY(acosh)
JF_FROM_LIBRARY(atanh)
#undef JF_FROM_LIBRARY

// ---- complex numbers ----

// (a cosh x, b sinh x). Far out both are e^|x| / 2, applied in halves to put off overflow.
template <class R>
JF_INLINE Complex<R> scale_hyperbolic(R x, R a, R b) {
  if (abs(x) > 80) {
    const R root = exp(abs(x) / 2);
    return {scale_part(scale_part(a, root / 2), root),
            scale_part(scale_part(x < 0 ? -b : b, root / 2), root)};
  }
  return {scale_part(a, cosh(x)), x == 0 ? scale_part(x, b) : scale_part(b, sinh(x))};
}

template <class R>
JF_INLINE Complex<R> cosh(Complex<R> z) {
  R sine, cosine;
  sincos(z.im, sine, cosine);
  return scale_hyperbolic(z.re, cosine, sine);
}
template <class R>
JF_INLINE Complex<R> sinh(Complex<R> z) {
  R sine, cosine;
  sincos(z.im, sine, cosine);
  const Complex<R> swapped = scale_hyperbolic(z.re, sine, cosine);
  return {swapped.im, swapped.re};
}

template <class R> JF_INLINE Complex<R> times_i(Complex<R> z) { return {-z.im, z.re}; }
template <class R> JF_INLINE Complex<R> over_i(Complex<R> z) { return {z.im, -z.re}; }
template <class R> JF_INLINE Complex<R> sin(Complex<R> z) { return over_i(sinh(times_i(z))); }
template <class R> JF_INLINE Complex<R> cos(Complex<R> z) { return cosh(times_i(z)); }
template <class R> JF_INLINE Complex<R> tan(Complex<R> z) { return over_i(tanh(times_i(z))); }

}  // namespace jf
