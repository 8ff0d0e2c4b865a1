// The scaling of one pair's parameters, and whether an FFT is accurate for them. All FFT routes use
// it.
//
// An FFT spreads its rounding error evenly over a period of P values, so its relative error is that
// for parameters of uniform magnitude times the amplification |alpha| |k| |beta| / (sqrt(P) |W|).
// The gradient of alpha has the amplification with alpha = 1, that of beta with beta = 1, and that
// of k has none.
#pragma once

#include "common/thread_group.h"

namespace lk {

// Parameters of uniform magnitude give errors of about 3e-7 in float32 and 5e-16 in float64.
template <class T>
constexpr float kMaxAmplification = sizeof(T) == 8 ? 1000 : 24;

// As `ilogb` for a positive number, and `ldexp` of 1, at a tenth of their cost.
LK_HOST_DEVICE int get_exponent(double value) {
  return int(cast_bits<int64_t>(value) >> 52 & 2047) - 1023;
}
LK_HOST_DEVICE double get_power_of_two(int exponent) {
  return cast_bits<double>(int64_t(std::max(0, std::min(exponent + 1023, 2047))) << 52);
}

struct PairScaling {
  // The least powers of two that bound the norm of k, and the magnitudes in alpha and beta.
  int k_exponent, alpha_exponent, beta_exponent;
  int needs_direct;  // whether the FFT could miss the error bound, so that direct sums must run
};

// Statistics from one pass over a pair's parameters. An absent scale counts as ones.
struct PairSummary {
  struct Scale {
    double squares, min, max;  // of the magnitudes
  };
  double k_squares, toeplitz_squares;  // the second is over the matrix without its scales
  Scale alpha, beta;
};

// Parameter is the storage type and T the compute type. alpha and beta may be null. Every thread of
// the group receives each result.
template <class T, class Parameter>
struct PairParameters {
  const Parameter *k, *alpha, *beta;
  int lookback, horizon;

  LK_HOST_DEVICE int get_lag_count() const { return lookback + horizon - 1; }
  LK_HOST_DEVICE T get_alpha(int h) const { return alpha ? T(alpha[h]) : T(1); }
  LK_HOST_DEVICE T get_beta(int l) const { return beta ? T(beta[l]) : T(1); }

  // In double, in which no square of a float overflows or underflows.
  template <class ThreadGroup>
  LK_HOST_DEVICE PairSummary compute_summary(const ThreadGroup& group) const {
    double sums[4] = {};
    T maxima[] = {0, 0, -3e38f, -3e38f};  // of alpha and beta, then of their negations
    const int lag_count = get_lag_count();
    for (int i = group.get_thread_index(); i < lag_count; i += group.get_thread_count()) {
      const double value = T(k[i]);
      sums[0] += value * value;
      sums[1] +=
          value * value * std::min(std::min(i + 1, lag_count - i), std::min(lookback, horizon));
      LK_UNROLL for (int s = 0; s < 2; s++) {
        if (i >= (s ? lookback : horizon)) continue;
        const T magnitude = std::fabs(s ? get_beta(i) : get_alpha(i));
        sums[2 + s] += double(magnitude) * magnitude;
        maxima[s] = std::max(maxima[s], magnitude);
        maxima[2 + s] = std::max(maxima[2 + s], -magnitude);
      }
    }
    group.all_reduce(sums, [](double x, double y) { return x + y; });
    group.all_reduce(maxima, [](T x, T y) { return std::max(x, y); });
    return {sums[0], sums[1], {sums[2], -maxima[2], maxima[0]}, {sums[3], -maxima[3], maxima[1]}};
  }

  template <class ThreadGroup>
  LK_HOST_DEVICE PairScaling measure_scaling(const ThreadGroup& group, const PairSummary& summary,
                                             double period, float max_amplification,
                                             bool needs_dalpha, bool needs_dbeta) const {
    const PairSummary::Scale &a = summary.alpha, &b = summary.beta;
    PairScaling scaling{std::max(-kMaxExponent, (get_bound_exponent(summary.k_squares) + 1) >> 1),
                        std::max(-kMaxExponent, get_bound_exponent(a.max)),
                        std::max(-kMaxExponent, get_bound_exponent(b.max)), 0};
    // The factors of `FftFactors` must be within float32's range.
    const int exponent_sum = std::max(scaling.k_exponent, 0) + std::max(scaling.alpha_exponent, 0) +
                             std::max(scaling.beta_exponent, 0) + 2 * get_exponent(period);
    scaling.needs_direct =
        !(summary.k_squares + a.squares + b.squares < 1e300) || exponent_sum > 120;
    if (scaling.needs_direct) return scaling;

    // A parameter of zeros requires nothing, since its results are exact zeros.
    const double unit = summary.k_squares * (1 / (period * max_amplification * max_amplification));
    const Norms required{unit * a.squares * b.squares, needs_dalpha * unit * horizon * b.squares,
                         needs_dbeta * unit * a.squares * lookback};
    const double with_min_beta = summary.toeplitz_squares * b.min * b.min;
    const Norms lower_bounds{a.min * a.min * with_min_beta, with_min_beta,
                             a.min * a.min * summary.toeplitz_squares};
    if (!lower_bounds.is_at_least(required)) {
      const int stride = std::min<float>(1 + max_amplification * max_amplification / 2, horizon);
      scaling.needs_direct = !sum_rows_until(group, required, scaling, stride);
    }
    return scaling;
  }

 private:
  static constexpr int kMaxExponent = sizeof(T) == 8 ? 480 : 126;

  // Squared norms of the matrix.
  struct Norms {
    double with_both, without_alpha, without_beta;

    LK_HOST_DEVICE bool is_at_least(const Norms& other) const {
      return with_both >= other.with_both && without_alpha >= other.without_alpha &&
             without_beta >= other.without_beta;
    }
  };

  static LK_HOST_DEVICE int get_bound_exponent(double magnitude) {
    return get_exponent(magnitude * (1 - 0x1p-53)) + 1;
  }

  // Adds up the matrix's rows, `stride` apart, until their norms reach `required`. Every partial
  // sum is a lower bound, so an amplification of A takes A^2 / max_amplification^2 of the rows.
  template <class ThreadGroup>
  LK_HOST_DEVICE bool sum_rows_until(const ThreadGroup& group, const Norms& required,
                                     const PairScaling& scaling, int stride) const {
    const T k_unit = get_power_of_two(-scaling.k_exponent),
            beta_unit = get_power_of_two(-scaling.beta_exponent);
    const double k_factor = get_power_of_two(2 * scaling.k_exponent),
                 beta_factor = get_power_of_two(2 * scaling.beta_exponent);
    Norms totals{};
    for (int first = 0; first < stride; first++) {
      double sums[3] = {};
      for (int h = first; h < horizon; h += stride) {
        T scaled_squares = 0, unscaled_squares = 0;
        const Parameter* row = k + (lookback - 1 + h);
        const auto add_terms = [&](auto get_scale) LK_LAMBDA {
          T scaled = 0, unscaled = 0;
          LK_SIMD(reduction(+ : scaled, unscaled))
          for (int l = group.get_thread_index(); l < lookback; l += group.get_thread_count()) {
            const T weight = T(row[-l]) * k_unit, scaled_weight = weight * get_scale(l);
            unscaled += weight * weight;
            scaled += scaled_weight * scaled_weight;
          }
          scaled_squares = scaled, unscaled_squares = unscaled;
        };
        beta ? add_terms([&](int l) LK_LAMBDA { return T(beta[l]) * beta_unit; })
             : add_terms([&](int) LK_LAMBDA { return beta_unit; });
        const double alpha_square = double(get_alpha(h)) * get_alpha(h);
        sums[0] += alpha_square * scaled_squares;
        sums[1] += scaled_squares;
        sums[2] += alpha_square * unscaled_squares;
      }
      group.all_reduce(sums, [](double x, double y) { return x + y; });
      totals.with_both += sums[0] * k_factor * beta_factor;
      totals.without_alpha += sums[1] * k_factor * beta_factor;
      totals.without_beta += sums[2] * k_factor;
      if (totals.is_at_least(required)) return true;
    }
    return false;
  }
};

// The powers of two by which an FFT in T scales a pair's parameters. No intermediate value then
// exceeds the row's largest, so a row near the top of T's range does not overflow.
template <class T>
struct FftFactors {
  T k, alpha, beta;  // for the transforms' inputs
  T product;         // the reciprocal of their product

  LK_HOST_DEVICE FftFactors(const PairScaling& scaling, double period) {
    const int shift = get_exponent(period) + 1;
    k = get_power_of_two(-scaling.k_exponent);
    alpha = get_power_of_two(-scaling.alpha_exponent - shift);
    beta = get_power_of_two(-scaling.beta_exponent - shift);
    product = get_power_of_two(scaling.k_exponent + scaling.alpha_exponent + scaling.beta_exponent +
                               2 * shift);
  }
};

}  // namespace lk
