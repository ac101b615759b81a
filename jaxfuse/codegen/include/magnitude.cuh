// Absolute values and signs: those of arithmetic.cuh, and the complex ones.
#pragma once
#include "division.cuh"

namespace jf {

JF_INLINE double abs(c128 z) { return ::hypot(z.re, z.im); }

// Scaling by a power of two near the larger part keeps the squares in range.
JF_INLINE float abs(c64 z) {
  const float larger = ::fmaxf(abs(z.re), abs(z.im));
  const u32 exponent = bit_cast<u32>(larger) & 0x7e000000u;
  const float down = bit_cast<float>(0x7e800000u - exponent);
  const float up = bit_cast<float>(0x00800000u + exponent);
  const float re = z.re * down, im = z.im * down;
  return ptx::choose(larger > largest_float, larger, sqrt_in_range(fma(re, re, im * im)) * up);
}

template <class R>
JF_INLINE Complex<R> sign(Complex<R> z) {
  const R length = abs(z);
  return length == 0 ? Complex<R>{} : Complex<R>{z.re / length, z.im / length};
}

}  // namespace jf
