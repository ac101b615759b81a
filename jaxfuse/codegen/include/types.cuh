// The C type of every dtype. Each has the layout of an array element, and T{} is zero.
#pragma once

#define JF_INLINE __device__ __forceinline__
// For rare, long paths: one copy in the kernel, however many points a thread owns.
#define JF_OUTLINE static __device__ __noinline__

namespace jf {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The encoding of a float type. `beyond` is the code after the largest finite one: infinity, or
// NaN in e4m3, which has no infinity.
template <class Unsigned, int Exponent, int Mantissa, bool HasInfinity = true>
struct Format {
  using Bits = Unsigned;
  static constexpr int exponent = Exponent, mantissa = Mantissa;
  static constexpr int bias = (1 << (Exponent - 1)) - 1;
  static constexpr Bits sign = Bits(1) << (Exponent + Mantissa);
  static constexpr Bits magnitude = sign - 1;
  static constexpr Bits beyond = HasInfinity ? magnitude >> Mantissa << Mantissa : magnitude;
};

// A float of fewer than 32 bits. Ops are overloaded on Narrow<F> and on Complex<R>, so that the
// overload on a bare T is left with the integers.
template <class F>
struct Narrow {
  typename F::Bits bits;
};

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;
  Complex() = default;
  JF_INLINE constexpr Complex(R re, R im) : re(re), im(im) {}
};

using e4m3 = Narrow<Format<u8, 4, 3, false>>;
using e5m2 = Narrow<Format<u8, 5, 2>>;
using f16 = Narrow<Format<u16, 5, 10>>;
using bf16 = Narrow<Format<u16, 8, 7>>;
using c64 = Complex<float>;
using c128 = Complex<double>;

template <class T> struct FormatOf;
template <class F> struct FormatOf<Narrow<F>> : F {};
template <> struct FormatOf<float> : Format<u32, 8, 23> {};
template <> struct FormatOf<double> : Format<u64, 11, 52> {};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_narrow = false;
template <class F> constexpr bool is_narrow<Narrow<F>> = true;
template <class T> constexpr bool is_complex = is_same<T, c64> || is_same<T, c128>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <int Bytes> struct UnsignedOfSize;
template <> struct UnsignedOfSize<1> { using Type = u8; };
template <> struct UnsignedOfSize<2> { using Type = u16; };
template <> struct UnsignedOfSize<4> { using Type = u32; };
template <> struct UnsignedOfSize<8> { using Type = u64; };
template <class T> using Unsigned = typename UnsignedOfSize<sizeof(T)>::Type;

// Arithmetic in this type wraps around. A narrower one would be promoted to int, and overflow.
template <class T> using Wrapping = typename UnsignedOfSize<(sizeof(T) > 4 ? 8 : 4)>::Type;

template <class To, class From>
JF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the width");
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
#endif
  return to;
}

}  // namespace jf
