// Exponentials, logarithms and the functions made of them. None has a branch below 64 bits.
#pragma once
#include "magnitude.cuh"

namespace jf {

constexpr float log2_e = 1.44269504f, ln_2 = 0.693147182f;

// The coefficients come lowest power first.
template <class R, class... Rest>
JF_INLINE R horner(R x, R lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return lowest;
  else return fma(horner(x, rest...), x, lowest);
}

// ---- float and double ----

JF_LIBRARY_UNARY(exp, exp)
JF_LIBRARY_UNARY(exp2, exp2)
JF_LIBRARY_UNARY(expm1, expm1)
JF_LIBRARY_UNARY(log, log)
JF_LIBRARY_UNARY(log2, log2)
JF_LIBRARY_UNARY(tanh, tanh)

JF_INLINE double log1p(double x) { return ::log1p(x); }

// Writes 1 + x as 2^k (1 + m) with m in [-1/4, 1/2], taking m from x so that none of x is lost.
JF_INLINE float log1p(float x) {
  const float sum = 1.0f + x;
  const u32 k_field = (bit_cast<u32>(sum) - bit_cast<u32>(0.75f)) & 0xff800000u;
  const float four_scaled = bit_cast<float>(bit_cast<u32>(4.0f) - k_field);  // 2^-k may not exist
  const float m = bit_cast<float>(bit_cast<u32>(x) - k_field) + fma(four_scaled, 0.25f, -1.0f);
  const float series = horner(m, -0.5f, 0.33333448f, -0.25000095f, 0.19990864f, -0.16647339f,
                              0.14478412f, -0.13160901f, 0.10462224f, -0.045068692f);
  const float y = fma(float(i32(k_field)), ln_2 * 0x1p-23f, fma(m * series, m, m));
  const bool regular = sum > 0 && sum <= largest_float;
  return copysign(ptx::choose(regular, y, ptx::lg2_ftz(sum)), x);
}

// Equal infinities have no difference to go by.
template <class T>
JF_INLINE T logaddexp(T a, T b) {
  return max(a, b) + log1p(exp(a == b ? T(0) : -abs(a - b)));
}

// The exponential of -|x| cannot overflow, so tiny results keep their digits.
JF_INLINE float logistic(float x) {
  const float small = exp(-abs(x));
  const float dividend = x < 0 ? small : 1.0f, divisor = 1.0f + small;
  const float reciprocal = ptx::rcp_ftz(divisor);
  const float quotient = dividend * reciprocal;
  return fma(fma(-divisor, quotient, dividend), reciprocal, quotient);
}
JF_INLINE double logistic(double x) {
  const double small = exp(-abs(x));
  return (x < 0 ? small : 1.0) / (1.0 + small);
}

// ---- narrow floats: the special-function unit is well within their ulp ----

namespace coarse {

// Of the narrow types only bf16 reaches float's subnormals, which the _ftz forms would lose.
template <class F>
JF_INLINE float exp2(float x, float scale) {
  if constexpr (F::exponent == 8) return square(ptx::ex2_ftz(x * (0.5f * scale)));
  else return ptx::ex2_ftz(x * scale);
}
template <class F>
JF_INLINE float log2(float x) { return F::exponent == 8 ? ptx::lg2(x) : ptx::lg2_ftz(x); }

// Near zero, adding or taking away 1 would leave few digits, and two terms of the series suffice.
JF_INLINE float expm1(float x) {
  const float near = x * fma(x, 0.5f, 1.0f), far = ptx::ex2_ftz(x * log2_e) - 1.0f;
  return abs(x) < 0x1p-7f ? near : far;
}
JF_INLINE float log1p(float x) {
  const float near = x * fma(x, -0.5f, 1.0f), far = ptx::lg2_ftz(1.0f + x) * ln_2;
  return abs(x) < 0x1p-7f ? near : far;
}

// 2^-16 / (2^-16 + 2^-16 e^-x): the common factor keeps subnormal results within reach.
JF_INLINE float logistic(float x) {
  return 0x1p-16f * ptx::rcp_ftz(0x1p-16f + ptx::ex2_ftz(fma(x, -log2_e, -16.0f)));
}

}  // namespace coarse

template <class F>
JF_INLINE Narrow<F> exp(Narrow<F> x) {
  return round_to<Narrow<F>>(coarse::exp2<F>(widen(x), log2_e));
}
template <class F>
JF_INLINE Narrow<F> exp2(Narrow<F> x) {
  return round_to<Narrow<F>>(coarse::exp2<F>(widen(x), 1.0f));
}
template <class F>
JF_INLINE Narrow<F> log(Narrow<F> x) {
  return round_to<Narrow<F>>(coarse::log2<F>(widen(x)) * ln_2);
}
JF_NARROW_UNARY(log2, coarse::log2<F>)
JF_NARROW_UNARY(expm1, coarse::expm1)
JF_NARROW_UNARY(log1p, coarse::log1p)
JF_NARROW_BINARY(logaddexp, logaddexp)
JF_NARROW_UNARY(logistic, coarse::logistic)

// The instruction's relative error of 2^-11 is too much for f16 alone.
#if JF_ARCH >= 750
JF_NARROW_UNARY(tanh, ptx::tanh)
#else
JF_NARROW_UNARY(tanh, tanh)
#endif
JF_INLINE f16 tanh(f16 x) { return round_to<f16>(tanh(widen(x))); }

// ---- complex numbers ----

JF_INLINE void sincos(float x, float& sine, float& cosine) { ::sincosf(x, &sine, &cosine); }
JF_INLINE void sincos(double x, double& sine, double& cosine) { ::sincos(x, &sine, &cosine); }
JF_LIBRARY_BINARY(atan2, atan2)

// A product in which an exact zero stays zero, even beside an infinity or a NaN.
template <class R>
JF_INLINE R scale_part(R part, R factor) {
  return part == 0 && !is_finite(factor) ? part : part * factor;
}

template <class R>
JF_INLINE Complex<R> exp(Complex<R> z) {
  R sine, cosine;
  sincos(z.im, sine, cosine);
  // e^re may overflow although its products with the sine and cosine do not.
  const bool large = z.re > 80;
  const R first = exp(large ? z.re / 2 : z.re), second = large ? first : R(1);
  if (first == 0 && !is_finite(z.im)) return {};
  return {cosine * first * second, scale_part(scale_part(sine, first), second)};
}

template <class R>
JF_INLINE Complex<R> log(Complex<R> z) {
  const R larger = max(abs(z.re), abs(z.im)), smaller = min(abs(z.re), abs(z.im));
  const R angle = atan2(z.im, z.re);
  if (larger > R(0.5) && larger < 2) {  // near the unit circle, |z| would round to 1
    return {log1p(fma(smaller, smaller, fma(larger, larger, R(-1)))) / 2, angle};
  }
  if (larger == 0 || !is_finite(larger)) return {log(abs(z)), angle};
  return {log(larger) + log1p(square(smaller / larger)) / 2, angle};
}

// tanh(a + ib) = (sinh a cosh a + i sin b cos b) / (sinh^2 a + cos^2 b), where nothing cancels.
template <class R>
JF_INLINE Complex<R> tanh(Complex<R> z) {
  R sine, cosine;
  sincos(z.im, sine, cosine);
  if (abs(z.re) > 20 && (is_finite(z.im) || !is_finite(z.re))) {
    const R tail = is_finite(z.im) ? 4 * sine * cosine * exp(-2 * abs(z.re)) : R(0);
    return {copysign(R(1), z.re), tail};
  }
  const R grown = expm1(abs(z.re));
  const R sinh = copysign((grown + grown / (grown + 1)) / 2, z.re);
  const R divisor = fma(sinh, sinh, cosine * cosine);
  return {sinh * sqrt(fma(sinh, sinh, R(1))) / divisor, z.im == 0 ? z.im : sine * cosine / divisor};
}

}  // namespace jf
