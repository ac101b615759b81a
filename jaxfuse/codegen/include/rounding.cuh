// Rounding to integers and to fewer digits, and stepping between neighbouring floats.
#pragma once
#include "arithmetic.cuh"

namespace jf {

JF_LIBRARY_UNARY(floor, floor)
JF_LIBRARY_UNARY(ceil, ceil)
JF_LIBRARY_UNARY(round_away, round)
JF_LIBRARY_UNARY(round_even, rint)
JF_NARROW_UNARY(floor, floor)
JF_NARROW_UNARY(ceil, ceil)
JF_NARROW_UNARY(round_away, round_away)
JF_NARROW_UNARY(round_even, round_even)

template <class T>
JF_INLINE T nextafter(T from, T to) {
  using Bits = Unsigned<T>;
  if (ne(from, from)) return from;
  if (ne(to, to) || eq(from, to)) return to;
  if (eq(from, T{})) return bit_cast<T>(Bits((bit_cast<Bits>(to) & FormatOf<T>::sign) | 1));
  const bool outward = lt(from, to) == lt(T{}, from);
  return bit_cast<T>(Bits(bit_cast<Bits>(from) + (outward ? 1 : -1)));
}

// Rounds to a format with these field widths and no subnormals. The widths are constants in
// every kernel, so the conditions on them fold away.
template <class T>
JF_INLINE T reduce_precision(T x, i32 exponent, i32 mantissa) {
  using F = FormatOf<T>;
  using Bits = Wrapping<T>;
  const Bits sign = bit_cast<Unsigned<T>>(x) & F::sign;
  Bits code = bit_cast<Unsigned<T>>(x) & F::magnitude;
  if (mantissa < F::mantissa) {
    const int dropped = F::mantissa - mantissa;
    code = (code + (Bits(1) << (dropped - 1)) - 1 + (code >> dropped & 1)) >> dropped << dropped;
  }
  if (exponent < F::exponent) {
    const int reach = (1 << (exponent - 1)) - 1, field = int(code >> F::mantissa);
    code = field > F::bias + reach ? F::beyond : field <= F::bias - reach ? 0 : code;
  }
  return ne(x, x) ? x : bit_cast<T>(Unsigned<T>(sign | code));
}
// XLA works on an f16 here, so the values that e4m3 has in place of infinity can overflow.
JF_INLINE e4m3 reduce_precision(e4m3 x, i32 exponent, i32 mantissa) {
  return convert<e4m3>(reduce_precision(convert<f16>(x), exponent, mantissa));
}

}  // namespace jf
