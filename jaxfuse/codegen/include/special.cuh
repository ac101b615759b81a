// The error functions.
#pragma once
#include "exponential.cuh"

namespace jf {

JF_LIBRARY_UNARY(erf, erf)
JF_LIBRARY_UNARY(erfc, erfc)

JF_INLINE double erf_inv(double x) { return ::erfinv(x); }

// erf_inv(x) / x is nearly linear in w = -log2(1 - x^2) in the middle, and in its root in the
// tails. Both minimax fits are evaluated, since many warps of normal samples would take both.
JF_INLINE float erf_inv(float x) {
  const float minus_w = ptx::lg2_ftz(fma(-x, x, 1.0f));
  const float middle = horner(minus_w, 0.88622683f, -0.16082132f, 5.542011e-3f, 7.670648e-4f,
                              -3.7432987e-5f, -1.0589314e-5f, -4.2976197e-7f, 2.466988e-8f,
                              1.8006501e-9f);
  const float tail = horner(ptx::sqrt_ftz(-minus_w) - 3.5f, 2.746849f, 0.8324414f, 8.099439e-3f,
                            -5.7011507e-3f, 3.5906876e-3f, -1.7529299e-3f, 4.1606443e-4f,
                            7.877093e-5f, -5.205376e-5f);
  return x * ptx::choose(minus_w > -7.0f, middle, abs(tail));  // at x = 1 the fit goes to -inf
}

JF_NARROW_UNARY(erf, erf)
JF_NARROW_UNARY(erfc, erfc)
JF_NARROW_UNARY(erf_inv, erf_inv)

}  // namespace jf
