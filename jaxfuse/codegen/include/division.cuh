// Quotients, remainders and square roots.
//
// A fast_ form has no branch. It clears `ok` where its operands are out of its range, and
// otherwise returns the very bits of the plain form.
#pragma once
#include "arithmetic.cuh"

namespace jf {

// ---- integers: x / 0 is all ones, x % 0 is x, and the lowest value over -1 wraps ----

template <class T>
JF_INLINE T div(T a, T b) {
  return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? neg(a) : T(a / b);
}
template <class T>
JF_INLINE T rem(T a, T b) {
  return b == 0 ? a : is_signed<T> && b == T(-1) ? T(0) : T(a % b);
}

// ---- float and double ----

JF_OUTLINE float div(float a, float b) { return a / b; }
JF_OUTLINE float sqrt(float x) { return ::sqrtf(x); }
JF_INLINE double div(double a, double b) { return a / b; }
JF_INLINE double sqrt(double x) { return ::sqrt(x); }
JF_LIBRARY_BINARY(rem, fmod)
JF_LIBRARY_UNARY(rsqrt, rsqrt)
JF_LIBRARY_UNARY(cbrt, cbrt)

constexpr float largest_float = 0x1.fffffep127f;
// From here up, the residual of a quotient or a root does not underflow, and so is exact.
constexpr float least_exact_residual = 0x1p-101f;

// The neighbour toward zero, or NaN for a zero. `!(inward(x) < bound)` thus tests
// `x > bound || x == 0` with one comparison.
JF_INLINE float inward(float x) { return bit_cast<float>(bit_cast<u32>(x) - 1); }

// Correctly rounded for normal b, 1 / b and a / b, and an exact residual. All that depends on b
// alone is shared between points. Moving b's sign to a keeps the sign of a zero quotient.
JF_INLINE float divide_in_range(float a, float b) {
  const float divisor = abs(b);
  const float estimate = ptx::rcp_ftz(divisor);
  const float reciprocal = fma(fma(-divisor, estimate, 1.0f), estimate, estimate);
  const float dividend = bit_cast<float>(bit_cast<u32>(a) ^ (bit_cast<u32>(b) & 0x80000000u));
  const float quotient = dividend * reciprocal;
  return fma(-fma(divisor, quotient, -dividend), reciprocal, quotient);
}

JF_INLINE float fast_div(float a, float b, bool& ok) {
  const float quotient = divide_in_range(a, b);
  const float least = fma(abs(b), 0x1p-125f, least_exact_residual);
  // Overflow, an infinite or NaN operand and a zero or subnormal divisor all show in the quotient.
  ok &= (abs(b) < 0x1p126f) & !(abs(inward(a)) < least) & (abs(quotient) <= largest_float);
  return quotient;
}

// Correctly rounded for zeros, and for finite x with an exact residual.
JF_INLINE float sqrt_in_range(float x) {
  const float reciprocal = ptx::rsqrt_ftz(::fmaxf(x, 0x1p-126f));
  const float root = x * reciprocal;
  return fma(fma(-root, root, x), 0.5f * reciprocal, root);
}

JF_INLINE float fast_sqrt(float x, bool& ok) {
  ok &= !(inward(x) < least_exact_residual) & (x <= largest_float);
  return sqrt_in_range(x);
}

// ---- narrow floats: correctly rounded over their whole range, with no branch ----

// A quotient of 8-bit significands that is no tie lies 2^-17 or more from one, far beyond this
// error. Ties are subnormal, where the product is rounded onto them.
JF_INLINE bf16 div(bf16 a, bf16 b) {
  const float scale = abs(widen(b)) > 0x1p-100f ? 0.25f : 0x1p24f;  // keeps b and 1 / b normal
  return round_to<bf16>(widen(a) * scale * ptx::rcp_ftz(widen(b) * scale));
}
JF_INLINE bf16 sqrt(bf16 x) { return round_to<bf16>(ptx::sqrt(widen(x))); }

// All finite f16 and fp8 values are in range, and zeros and infinities need no precision.
template <class F>
JF_INLINE Narrow<F> div(Narrow<F> a, Narrow<F> b) {
  const float quotient = divide_in_range(widen(a), widen(b));
  return round_to<Narrow<F>>(quotient == quotient ? quotient : widen(a) * ptx::rcp_ftz(widen(b)));
}
template <class F>
JF_INLINE Narrow<F> sqrt(Narrow<F> x) {
  const float wide = widen(x);
  const bool in_range = wide >= 0 && wide <= largest_float;
  return round_to<Narrow<F>>(in_range ? sqrt_in_range(wide) : ptx::sqrt_ftz(wide));
}

JF_NARROW_BINARY(rem, rem)
JF_NARROW_UNARY(rsqrt, rsqrt)
JF_NARROW_UNARY(cbrt, cbrt)

// ---- complex numbers ----

// Smith's method, which divides through by the divisor's larger part so that nothing is squared.
template <class R, class Divide>
JF_INLINE Complex<R> smith_quotient(Complex<R> a, Complex<R> b, Divide divide) {
  const bool turn = abs(b.re) < abs(b.im);  // then multiply both by -i
  if (turn) a = {a.im, -a.re}, b = {b.im, -b.re};
  const R ratio = divide(b.im, b.re);
  const R scale = fma(b.im, ratio, b.re);
  return {divide(fma(a.im, ratio, a.re), scale), divide(fma(-a.re, ratio, a.im), scale)};
}

template <class R> JF_INLINE bool is_infinite(R x) { return x == x && !is_finite(x); }

// Where Smith's method loses both parts to NaN, C99 recovers the infinities and zeros.
template <class R>
JF_OUTLINE Complex<R> recover_quotient(Complex<R> a, Complex<R> b, Complex<R> lost) {
  const R infinity = bit_cast<R>(FormatOf<R>::beyond);
  if (b.re == 0 && b.im == 0) {
    return {copysign(infinity, b.re) * a.re, copysign(infinity, b.re) * a.im};
  }
  const auto direction = [](R x) { return copysign(R(is_infinite(x)), x); };
  R scale;
  if ((is_infinite(a.re) || is_infinite(a.im)) && is_finite(b.re) && is_finite(b.im)) {
    a = {direction(a.re), direction(a.im)}, scale = infinity;
  } else if ((is_infinite(b.re) || is_infinite(b.im)) && is_finite(a.re) && is_finite(a.im)) {
    b = {direction(b.re), direction(b.im)}, scale = 0;
  } else {
    return lost;
  }
  return {scale * (a.re * b.re + a.im * b.im), scale * (a.im * b.re - a.re * b.im)};
}

template <class R>
JF_OUTLINE Complex<R> div(Complex<R> a, Complex<R> b) {
  const Complex<R> q = smith_quotient(a, b, [](R x, R y) { return x / y; });
  return q.re != q.re && q.im != q.im ? recover_quotient(a, b, q) : q;
}

JF_INLINE c64 fast_div(c64 a, c64 b, bool& ok) {
  return smith_quotient(a, b, [&](float x, float y) { return fast_div(x, y, ok); });
}

// By a real number, the ratio is a zero that needs no division.
JF_INLINE c64 div(c64 a, float b) { return div(a, c64{b, 0.0f}); }
JF_INLINE c64 fast_div(c64 a, float b, bool& ok) {
  const float ratio = copysign(0.0f, b);
  return {fast_div(fma(a.im, ratio, a.re), b, ok), fast_div(fma(-a.re, ratio, a.im), b, ok)};
}

}  // namespace jf
