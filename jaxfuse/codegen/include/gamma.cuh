// The gamma function's logarithm, its derivatives, and Hurwitz's zeta function, which gives them.
#pragma once
#include "rounding.cuh"
#include "trigonometric.cuh"

namespace jf {

JF_LIBRARY_UNARY(lgamma, lgamma)

template <class R>
JF_INLINE R not_a_number() { return bit_cast<R>(FormatOf<R>::magnitude); }

// ---- digamma ----

// Around its root x0, digamma(x) = log(1 + (x - x0) / 4) + g (x - x0) / x, where g is a fit in
// 1 / (x + 1). The two terms have the same sign, so nothing cancels and no recurrence is needed.
JF_INLINE float digamma_of_positive(float x) {
  const auto from_root = [](float y) { return (y - 1.4616321f) - 1.243815e-8f; };
  const float near = ::fminf(x, 0x1p60f);  // from there on the second term is constant
  const float t = ptx::rcp_ftz(near + 1.0f) - 0.5f;
  const float g = horner(t, 0.98473835f, -0.6672614f, 0.17752719f, -0.12199653f, 0.08502909f,
                         -0.060663488f, 0.043867722f, -0.029260783f, 0.022450382f, -0.030323777f,
                         0.023486007f);
  // The factors of 4 keep a subnormal x from being flushed while its result is finite.
  return fma(4.0f * from_root(near) * g, ptx::rcp_ftz(4.0f * near), log1p(0.25f * from_root(x)));
}

JF_INLINE double digamma_of_positive(double x) {
  const auto from_root = [](double y) { return (y - 1.4616321449683622) - 9.549995429965697e-17; };
  const double near = ::fmin(x, 0x1p60), t = 1 / (near + 1) - 0.5;
  const double g = horner(t, 0.9847383282590468, -0.667261212937225, 0.1775272812333322,
                          -0.12201259161597451, 0.08503400695313293, -0.060310546711724665,
                          0.043672582305984343, -0.03235766182146901, 0.024540998032287698,
                          -0.019022401798738035, 0.015017505708396077, -0.012017149491153258,
                          9.692655151254965e-3, -7.848123857457992e-3, 6.383103074756226e-3,
                          -5.133312819138543e-3, 3.8998744537852292e-3, -3.1886957483539353e-3,
                          3.5079100735195077e-3, -2.6480351026414695e-3, -3.4763155664404135e-4,
                          -2.067706227588791e-4, 4.29700970018205e-3, -3.3088421523826306e-3);
  return from_root(near) * g / near + log1p(0.25 * from_root(x));
}

// By reflection. As in XLA, the poles are NaN.
template <class R>
JF_OUTLINE R digamma_of_negative(R x) {
  constexpr R pi = 3.141592653589793;
  const R fraction = x - round_even(x), size = abs(fraction);
  // Either angle is under pi / 4, where its own rounding costs the tangent little.
  const bool near_pole = size < R(0.25);
  const R tangent = tan(pi * (near_pole ? size : R(0.5) - size));
  const R pole = near_pole ? pi / tangent : pi * tangent;
  return size > 0 ? digamma_of_positive(1 - x) - copysign(pole, fraction) : not_a_number<R>();
}

JF_OUTLINE float digamma(float x) {
  return x < 0 ? digamma_of_negative(x) : digamma_of_positive(x);
}
JF_INLINE double digamma(double x) {
  return x < 0 ? digamma_of_negative(x) : digamma_of_positive(x);
}

JF_INLINE float fast_digamma(float x, bool& ok) {
  ok &= !(x < 0);
  return digamma_of_positive(x);
}
template <class F>
JF_INLINE Narrow<F> fast_digamma(Narrow<F> x, bool& ok) {
  return round_to<Narrow<F>>(fast_digamma(widen(x), ok));
}

// ---- zeta and polygamma: in double for all dtypes, since a power magnifies its base's error ----

// a^-s. The orders of polygamma are small integers, which need no logarithm.
JF_INLINE double inverse_power(double a, double s) {
  if (s > 8 || s != floor(s)) return ::pow(a, -s);
  const double inverse = 1 / a;
  double power = inverse;
  for (int k = 1; k < int(s); ++k) power *= inverse;
  return power;
}

// The sum of (q + k)^-s over k >= 0: nine terms, and the rest by Euler and Maclaurin's formula.
JF_OUTLINE double zeta_of_positive(double s, double q) {
  constexpr int terms = 9;
  constexpr double bernoulli[] = {  // B(2k) / (2k)!
    0.08333333333333333, -0.001388888888888889, 3.306878306878307e-05, -8.267195767195768e-07,
    2.08767569878681e-08, -5.284190138687493e-10, 1.3382536530684679e-11, -3.3896802963225827e-13,
    8.586062056277845e-15, -2.174868698558062e-16, 5.5090028283602295e-18, -1.3954464685812522e-19};
  const double a = q + terms, first = inverse_power(a, s), step = 1 / (a * a);
  double rest = 0;
#pragma unroll
  for (int k = 12; k > 0; --k) rest = bernoulli[k - 1] + (s + 2 * k - 1) * (s + 2 * k) * step * rest;
  // The integral is still a normal number where the first term no longer is.
  const double integral = first > 0x1p-1000 ? first * a : ::pow(a, 1 - s);
  double sum = integral > 0 ? integral / (s - 1) + first * (0.5 + s / a * rest) : 0;
#pragma unroll 1
  for (int k = terms - 1; k >= 0; --k) sum += inverse_power(q + k, s);
  return sum;
}

// Outside the domain and at the poles, the values are XLA's.
JF_OUTLINE double zeta(double s, double q) {
  const double infinity = bit_cast<double>(FormatOf<double>::beyond), nan = not_a_number<double>();
  const bool is_even = ::fmod(s, 2.0) == 0;
  if (s == 1) return infinity;
  if (q <= 0 && q == floor(q)) return is_even ? infinity : nan;
  if (!(s > 1) || !is_finite(s) || q != q) return nan;
  if (q > 0) return zeta_of_positive(s, q);
  if (s != floor(s)) return nan;
  // The terms with a negative base are those from ceil(q) - q on, less those from 1 - q on.
  const double up = q - floor(q), down = ceil(q) - q, beyond = zeta_of_positive(s, 1 - q);
  if (is_even) return zeta_of_positive(s, up) + (zeta_of_positive(s, down) - beyond);
  return up == down ? beyond : (zeta_of_positive(s, up) - zeta_of_positive(s, down)) + beyond;
}
JF_INLINE float zeta(float s, float q) { return float(zeta(double(s), double(q))); }

JF_OUTLINE double polygamma(double n, double x) {
  if (n == 0) return digamma(x == 0 ? 0 : x);  // XLA ignores the sign of this zero
  if (!(n > 0) || n != floor(n)) return not_a_number<double>();
  double factor = ::fmod(n, 2.0) == 0 ? -1 : 1;
  for (int k = 2; k <= n && is_finite(factor); ++k) factor *= k;
  return factor * zeta(n + 1, x);
}

// Order 1 is the derivative of digamma, and common enough for a fit: 1 / x^2 + trigamma(x + 1).
JF_INLINE float polygamma(float n, float x) {
  if (n != 1 || !(x > 0 && x < 0x1p120f)) return float(polygamma(double(n), double(x)));
  const float inverse = ptx::rcp_ftz(x), t = ptx::rcp_ftz(x + 1.0f);
  const float g = horner(t - 0.5f, 1.2898681f, 0.6531746f, 0.1308598f, -0.03521277f, -3.2423958e-4f,
                         8.885191e-3f, -6.800844e-3f, 4.7389386e-4f, 2.6808158e-3f);
  return fma(inverse, inverse, t * g);
}

JF_NARROW_UNARY(lgamma, lgamma)
JF_NARROW_UNARY(digamma, digamma)
JF_NARROW_BINARY(zeta, zeta)
JF_NARROW_BINARY(polygamma, polygamma)

}  // namespace jf
