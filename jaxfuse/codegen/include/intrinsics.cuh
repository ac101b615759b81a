// All the inline PTX of the ops. The host emulator replaces this one file with portable twins.
// No arithmetic is volatile, so the compiler may share, hoist and drop it like any other.
#pragma once
#include "types.cuh"

// Tests set an older architecture to reach its code paths on any machine.
#ifndef JF_ARCH
#define JF_ARCH __CUDA_ARCH__
#endif

namespace jf::ptx {

JF_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A kernel that begins with this may be launched while the one before it is still ending.
JF_INLINE void wait_for_predecessors() {
#if JF_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same value, which the optimizer cannot see through. It is no instruction itself.
template <class T>
JF_INLINE T opaque(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else if constexpr (sizeof(T) == 4) asm("" : "+r"(x));
  else if constexpr (sizeof(T) == 2) asm("" : "+h"(x));
  else x = T(opaque(short(x)));  // no register is as narrow as a byte
  return x;
}

// One special-function instruction each. With _ftz, subnormal operands and results become zero.
#define JF_APPROXIMATION(name, instruction)        \
  JF_INLINE float name(float x) {                  \
    float y;                                       \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                      \
  }
JF_APPROXIMATION(rcp_ftz, "rcp.approx.ftz.f32")
JF_APPROXIMATION(rsqrt_ftz, "rsqrt.approx.ftz.f32")
JF_APPROXIMATION(sqrt_ftz, "sqrt.approx.ftz.f32")
JF_APPROXIMATION(ex2_ftz, "ex2.approx.ftz.f32")
JF_APPROXIMATION(lg2_ftz, "lg2.approx.ftz.f32")
JF_APPROXIMATION(tanh, "tanh.approx.f32")
// These two scale subnormals into range, which takes three more instructions.
JF_APPROXIMATION(sqrt, "sqrt.approx.f32")
JF_APPROXIMATION(lg2, "lg2.approx.f32")
#undef JF_APPROXIMATION

// The compiler turns ?: into a branch when one side is long, which keeps points from overlapping.
JF_INLINE float choose(bool condition, float yes, float no) {
  float y;
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; selp.f32 %0, %2, %3, p; }"
      : "=f"(y)
      : "r"(u32(condition)), "f"(yes), "f"(no));
  return y;
}

// NaN propagates, and -0 is less than +0. From sm_80.
JF_INLINE float max(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}
JF_INLINE float min(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// An explicit .rn keeps the assembler from contracting a product and a sum.
#define JF_BINARY(T, name, instruction)                                   \
  JF_INLINE T name(T a, T b) {                                            \
    T y;                                                                  \
    asm(instruction " %0, %1, %2;" : "=h"(y.bits) : "h"(a.bits), "h"(b.bits)); \
    return y;                                                             \
  }
#define JF_COMPARISON(T, name, instruction)                               \
  JF_INLINE bool name(T a, T b) {                                         \
    u32 y;                                                                \
    asm("{ .reg .pred p; " instruction " p, %1, %2; selp.u32 %0, 1, 0, p; }" \
        : "=r"(y)                                                         \
        : "h"(a.bits), "h"(b.bits));                                      \
    return y;                                                             \
  }
// max and min from sm_80; the rest of bf16 from sm_90.
#define JF_HALF_PRECISION(T)          \
  JF_BINARY(T, add, "add.rn." #T)     \
  JF_BINARY(T, sub, "sub.rn." #T)     \
  JF_BINARY(T, mul, "mul.rn." #T)     \
  JF_BINARY(T, max, "max.NaN." #T)    \
  JF_BINARY(T, min, "min.NaN." #T)    \
  JF_COMPARISON(T, eq, "setp.eq." #T) \
  JF_COMPARISON(T, lt, "setp.lt." #T) \
  JF_COMPARISON(T, le, "setp.le." #T)
JF_HALF_PRECISION(f16)
JF_HALF_PRECISION(bf16)
#undef JF_HALF_PRECISION
#undef JF_COMPARISON
#undef JF_BINARY

// From sm_80.
JF_INLINE bf16 fma(bf16 a, bf16 b, bf16 c) {
  bf16 y;
  asm("fma.rn.bf16 %0, %1, %2, %3;" : "=h"(y.bits) : "h"(a.bits), "h"(b.bits), "h"(c.bits));
  return y;
}

JF_INLINE float to_float(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
JF_INLINE f16 to_f16(float x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
// From sm_80.
JF_INLINE bf16 to_bf16(float x) {
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

// From sm_89. The hardware converts pairs, and clamps to the largest finite value.
JF_INLINE e4m3 to_e4m3_saturating(float x) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return {u8(pair)};
}
JF_INLINE e5m2 to_e5m2_saturating(float x) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return {u8(pair)};
}
JF_INLINE f16 to_f16(e4m3 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
  return {u16(pair)};
}

}  // namespace jf::ptx
