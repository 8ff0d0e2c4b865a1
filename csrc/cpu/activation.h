// Activation functions of a SIMD vector. Each returns its value and its slope (derivative).
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/simd.h"

namespace lk::LK_ISA {

template <class V>
struct ActivationResult {
  V value, slope;
};

// As in torch, a NaN input gives NaN with slope 1.
template <class V>
LK_INLINE ActivationResult<V> compute_relu(V z) {
  return {z <= 0 ? V{} : z, z <= 0 ? V{} : V{} + 1};
}

// 2^t for t <= 0, with a relative error of about 2e-7. Returns 0 for t < -100, so that products
// with the result are not subnormal.
LK_INLINE Vec<float> compute_nonpositive_exp2(Vec<float> t) {
  constexpr float kRoundingShift =
      0x1.8p23f;  // adding this leaves the nearest integer in the low bits
  const Vec<float> shifted = t + kRoundingShift, f = t - (shifted - kRoundingShift);
  const Vec<float> power =
      1.f +
      f * (0.693146978f +
           f * (0.240222421f + f * (0.0555073375f + f * (0.00967151305f + f * 0.00132647273f))));
  const auto scale = Vec<float>((Vec<uint32_t>(shifted) + 127) << 23);
  return t < -100.f ? Vec<float>{} : power * scale;
}

// e^t for t <= 0.
LK_INLINE Vec<float> compute_nonpositive_exp(Vec<float> t) {
  return compute_nonpositive_exp2(t * float(M_LOG2E));
}

// e^t for t <= 0 to double precision: range reduction to a power of 2, then a Taylor series.
// Returns 0 for t < -700.
LK_INLINE Vec<double> compute_nonpositive_exp(Vec<double> t) {
  using V = Vec<double>;
  constexpr double kRoundingShift = 0x1.8p52, kLn2High = 0x1.62e42feep-1,
                   kLn2Low = 0x1.a39ef35793c76p-33;
  const V shifted = t * M_LOG2E + kRoundingShift, integer_part = shifted - kRoundingShift;
  const V remainder = t - integer_part * kLn2High - integer_part * kLn2Low,
          square = remainder * remainder;
  V even{}, odd{};
  double factorial = 6227020800;  // 13!
  LK_UNROLL for (int n = 13; n > 0; factorial /= std::max(n * (n - 1), 1), n -= 2) {
    odd = odd * square + 1 / factorial;
    even = even * square + n / factorial;
  }
  const auto scale = V((Vec<uint64_t>(shifted) + 1023) << 52);
  return t < -700 ? V{} : (even + odd * remainder) * scale;
}

constexpr double kInverseSqrt2Pi = 0.3989422804014327;  // 1 / sqrt(2 pi)

// The exact (erf) form. The normal tail is the density times a polynomial in 1 / (1 + p|z|), to
// 7.5e-8 (Abramowitz and Stegun 26.2.17), so the slope comes from the same exponential.
LK_INLINE ActivationResult<Vec<float>> compute_gelu(Vec<float> z) {
  using V = Vec<float>;
  const V magnitude = V(Vec<uint32_t>(z) & 0x7fffffff), t = 1.f / (1.f + 0.2316419f * magnitude);
  const V density =
      float(kInverseSqrt2Pi) * compute_nonpositive_exp2(z * z * float(-0.5 * M_LOG2E));
  const V series = 0.319381530f + t * (-0.356563782f +
                                       t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const V tail = density * t * series, cdf = z < 0 ? tail : 1.f - tail;
  return {z * cdf, cdf + z * density};
}

LK_INLINE ActivationResult<Vec<double>> compute_gelu(Vec<double> z) {
  const Vec<double> density = kInverseSqrt2Pi * compute_nonpositive_exp(-0.5 * z * z);
  Vec<double> cdf{};
  for (int i = 0; i < kLanes<double>; i++) cdf[i] = 0.5 * std::erfc(-z[i] * M_SQRT1_2);
  return {z * cdf, cdf + z * density};
}

// The odd Taylor series is used below 1/4, where 1 - e^(-2|z|) would cancel.
LK_INLINE Vec<float> compute_tanh(Vec<float> z) {
  using V = Vec<float>;
  const V square = z * z, power = compute_nonpositive_exp(z < 0 ? 2 * z : -2 * z),
          magnitude = (1 - power) / (1 + power);
  const V series =
      1 +
      square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < 0.0625f ? z * series : z < 0 ? -magnitude : magnitude;
}

LK_INLINE Vec<double> compute_tanh(Vec<double> z) {
  for (int i = 0; i < kLanes<double>; i++) z[i] = std::tanh(z[i]);
  return z;
}

// Calls f(function) with the function for `activation`. Does nothing for Activation::none.
template <class F>
LK_INLINE void dispatch_activation(Activation activation, F f) {
  if (activation == Activation::gelu) f([](auto z) LK_LAMBDA { return compute_gelu(z); });
  if (activation == Activation::relu) f([](auto z) LK_LAMBDA { return compute_relu(z); });
}

}  // namespace lk::LK_ISA
