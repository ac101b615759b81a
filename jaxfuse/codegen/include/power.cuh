// Powers, and the complex square root.
#pragma once
#include "exponential.cuh"

namespace jf {

JF_LIBRARY_BINARY(pow, pow)
JF_NARROW_BINARY(pow, pow)

// x^(Halves / 2), such as the -1.5 of a force law. It is a product of x and of an estimate of
// x^-0.5, in twice the precision of a float, corrected for the error of that estimate.
template <int Halves>
JF_INLINE float fast_half_power(float x, bool& ok) {
  constexpr int roots = Halves < 0 ? -Halves : 1;
  constexpr int factors = Halves < 0 ? -Halves - 1 : (Halves + 1) / 2;
  ok &= (x >= 0x1p-36f) & (x <= 0x1p36f);  // so that no low part underflows
  const float root = ptx::rsqrt_ftz(x), product = x * root, factor = Halves < 0 ? root : x;
  const float error = fma(-fma(x, root, -product), root, fma(-product, root, 1.0f));
  float high = root, low = 0.0f;
#pragma unroll
  for (int i = 0; i < factors; ++i) {
    const float next = high * factor, residual = fma(high, factor, -next);
    low = i ? fma(low, factor, residual) : residual;
    high = next;
  }
  return high + fma(high, 0.5f * roots * error, low);
}

template <int Halves>
JF_OUTLINE float half_power(float x) {
  bool ok = true;
  const float power = fast_half_power<Halves>(x, ok);
  return ok ? power : pow(x, 0.5f * Halves);
}

// In double for both widths, as the exponential magnifies the rounding of its argument.
template <class R>
JF_OUTLINE Complex<R> pow(Complex<R> base, Complex<R> exponent) {
  if (eq(exponent, {0, 0}) || eq(base, {1, 0})) return {1, 0};
  if (eq(base, {0, 0}) && exponent.re > 0 && exponent.im == 0) return {};
  return convert<Complex<R>>(exp(mul(convert<c128>(exponent), log(convert<c128>(base)))));
}

// The larger part of the root comes from a sum that cannot cancel, and the other from that part.
template <class R>
JF_INLINE Complex<R> sqrt(Complex<R> z) {
  if (is_infinite(z.im)) return {abs(z.im), z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  const bool small = abs(z.re) < 1 && abs(z.im) < 1;
  const R scale = small ? R(0x1p60) : R(0.25), unscale = small ? R(0x1p-30) : R(2);
  const Complex<R> scaled = {z.re * scale, z.im * scale};
  const R larger = sqrt((abs(scaled) + abs(scaled.re)) / 2) * unscale;
  const R smaller = abs(z.im) / (2 * larger);
  if (z.re < 0) return {smaller, z.im < 0 ? -larger : larger};  // XLA ignores a zero's sign here
  return {larger, copysign(smaller, z.im)};
}

}  // namespace jf
