// The modified Bessel functions of orders 0 and 1, scaled by exp(-|x|).
//
// Near zero each is exp(-|x|) times a fit in x^2, and far out 1 / sqrt(|x|) times a fit in 1 / |x|.
// Both are evaluated, since most warps would take both.
#pragma once
#include "exponential.cuh"

namespace jf {

JF_INLINE float bessel_scaled(float size, float near, float far) {
  return ptx::choose(size < 6.0f, exp(-size) * near, ptx::rsqrt_ftz(size) * far);
}
JF_INLINE double bessel_scaled(double size, double near, double far) {
  return size < 12 ? exp(-size) * near : rsqrt(size) * far;
}

JF_INLINE float bessel_i0e(float x) {
  const float near = horner(x * x, 1.0f, 0.24999997f, 0.015625026f, 4.3401762e-4f, 6.7835726e-6f,
                            6.762931e-8f, 4.814235e-10f, 2.0760479e-12f, 1.457697e-14f);
  const float far = horner(ptx::rcp_ftz(abs(x)), 0.3989423f, 0.04986908f, 0.027958743f,
                           0.031248484f, 0.033034973f, 1.4232227e-3f, 1.1624662f);
  return bessel_scaled(abs(x), near, far);
}

JF_INLINE double bessel_i0e(double x) {
  const double near = horner(x * x, 1.0, 0.25000000000000044, 0.015624999999999386,
                             4.340277777780927e-4, 6.781684027697961e-6, 6.78168402894224e-8,
                             4.709502786338945e-10, 2.402807615857722e-12, 9.385964122455987e-15,
                             2.896912309746458e-17, 7.24205536788592e-20, 1.4966766639983302e-22,
                             2.593526314053824e-25, 3.882266049727949e-28, 4.6394344037214e-31,
                             6.667136399823752e-34, 1.6068790853856783e-37, 1.0941835200036425e-39);
  const double far = horner(1 / abs(x), 0.3989422804014327, 0.049867785050131744,
                            0.028050629143993307, 0.02921938167862615, 0.04474770047268715,
                            0.08983490226234675, 0.2987564164379939, -3.7484340160225895,
                            201.37939290549292, -6450.176798357674, 153137.5588693115,
                            -2641322.085438387, 32713281.400527608, -281994195.1834677,
                            1597894923.175995, -5310563150.012067, 7783198191.467744);
  return bessel_scaled(abs(x), near, far);
}

JF_INLINE float bessel_i1e(float x) {
  const float near = horner(x * x, 0.5f, 0.06250007f, 2.6041141e-3f, 5.4268206e-5f, 6.7623864e-7f,
                            5.7830762e-9f, 2.8859635e-11f, 2.3558282e-13f);
  const float far = horner(ptx::rcp_ftz(abs(x)), 0.3989423f, -0.14960466f, -0.046662197f,
                           -0.042695113f, -0.051712696f, 0.038811862f, -1.4438171f);
  return copysign(bessel_scaled(abs(x), abs(x) * near, far), x);
}

JF_INLINE double bessel_i1e(double x) {
  const double near = horner(x * x, 0.5, 0.06250000000000003, 2.6041666666666266e-3,
                             5.4253472222240176e-5, 6.781684027737203e-7, 5.651403357018441e-9,
                             3.3639305647848676e-11, 1.501754744604982e-13, 5.214425044813804e-16,
                             1.448454815104294e-18, 3.2918680744990208e-21, 6.235816468486899e-24,
                             9.978460666661343e-27, 1.384092571822332e-29, 1.5588617663366042e-32,
                             2.0414112347299702e-35, 5.580992184241286e-39, 2.9608452243472677e-41);
  const double far = horner(1 / abs(x), 0.39894228040143265, -0.14960335515048692,
                            -0.046751048541018365, -0.04090714243741082, -0.057531493577502195,
                            -0.10992816611123538, -0.3438630562240672, 3.859000601570977,
                            -211.01030012201002, 6738.255846016664, -159686.0454726189,
                            2748705.9031140693, -33971752.37567704, 292173349.75838953,
                            -1651345406.697959, 5471844208.858177, -7990849640.830506);
  return copysign(bessel_scaled(abs(x), abs(x) * near, far), x);
}

JF_NARROW_UNARY(bessel_i0e, bessel_i0e)
JF_NARROW_UNARY(bessel_i1e, bessel_i1e)

}  // namespace jf
