// Powers, and the complex square root.
#pragma once
#include "exponential.cuh"

namespace jf {

JF_LIBRARY_BINARY(pow, pow)
JF_NARROW_BINARY(pow, pow)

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
