// The scalings (see lag/scaling.h) of all pairs of a call on the CPU.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "lag/plan.h"
#include "lag/scaling.h"

namespace lk::LK_ISA {

template <class V>
LK_INLINE V take_max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
LK_INLINE Scalar<V> find_lane_max(V v) {
  if constexpr (kLanesOf<V> > 2) {
    using Half = typename VectorOf<Scalar<V>, kLanesOf<V> / 2>::type;
    return find_lane_max(
        take_max(load_unaligned<Half>(&v),
                 load_unaligned<Half>(reinterpret_cast<char*>(&v) + sizeof(Half))));
  } else {
    return take_max(v[0], v[1]);
  }
}

// Calls f(values, indices, mask_overlap) for vectors that cover `count` >= kLanes<T> values. The
// last vector may overlap the previous one, and mask_overlap(terms) zeroes the overlapping lanes.
template <class T, class F>
LK_INLINE void for_each_vector(const T* values, int count, F f) {
  using V = Vec<T>;
  V lanes;
  LK_UNROLL for (int i = 0; i < kLanes<T>; i++) lanes[i] = i;
  V indices = lanes;
  int start = 0;
  for (; start + kLanes<T> < count; start += kLanes<T>, indices += kLanes<T>) {
    f(load_unaligned<V>(values + start), indices, [](V terms) { return terms; });
  }
  const int last = count - kLanes<T>;
  f(load_unaligned<V>(values + last), lanes + T(last),
    [&](V terms) { return lanes >= T(start - last) ? terms : V{}; });
}

// As `PairParameters::compute_summary`, vectorized in T, which is several times as fast.
template <class T>
PairSummary summarize_pair(const PairParameters<T, T>& pair_parameters) {
  using V = Vec<T>;
  const int min_length = std::min(pair_parameters.lookback, pair_parameters.horizon),
            lag_count = pair_parameters.get_lag_count();
  const auto is_short = [](const T* values, int count) { return values && count < kLanes<T>; };
  if (lag_count < kLanes<T> || is_short(pair_parameters.alpha, pair_parameters.horizon) ||
      is_short(pair_parameters.beta, pair_parameters.lookback)) {
    return pair_parameters.compute_summary(SingleThreadGroup{});
  }
  const auto summarize_scale = [](const T* values, int count) -> PairSummary::Scale {
    if (!values) return {double(count), 1, 1};
    V squares{}, max{}, negated_min = broadcast_scalar<T>(-3e38f);
    for_each_vector(values, count, [&](V v, V, auto mask_overlap) LK_LAMBDA {
      const V magnitude = take_max(v, -v);
      squares += mask_overlap(v * v);
      max = take_max(max, magnitude), negated_min = take_max(negated_min, -magnitude);
    });
    return {sum_lanes(squares), -find_lane_max(negated_min), find_lane_max(max)};
  };
  V k_squares{}, toeplitz_squares{};
  for_each_vector(pair_parameters.k, lag_count, [&](V v, V indices, auto mask_overlap) LK_LAMBDA {
    const V negated_counts =
        take_max(take_max(-1 - indices, indices - T(lag_count)), broadcast_scalar<T>(-min_length));
    const V squares = mask_overlap(v * v);
    k_squares += squares, toeplitz_squares -= squares * negated_counts;
  });
  const PairSummary summary{sum_lanes(k_squares), sum_lanes(toeplitz_squares),
                            summarize_scale(pair_parameters.alpha, pair_parameters.horizon),
                            summarize_scale(pair_parameters.beta, pair_parameters.lookback)};
  // In float, a square may have overflowed or underflowed, and a long index is not exact.
  const auto is_safe = [](double squares) { return squares > 1e-24 && squares < 1e24; };
  const bool is_exact = is_safe(summary.k_squares) && is_safe(summary.alpha.squares) &&
                        is_safe(summary.beta.squares) && lag_count < 1 << 24;
  return is_exact ? summary : pair_parameters.compute_summary(SingleThreadGroup{});
}

// The accuracy test covers the `gradients` that are not null.
template <class T>
std::vector<PairScaling> measure_scalings(const LagPlan& plan, const LagParameters& parameters,
                                          const LagParameters& gradients, int thread_count) {
  std::vector<PairScaling> scalings(plan.channel_count * plan.get_pairs_per_channel());
  const auto measure_pair = [&](Index pair, int) {
    const auto get_row = [&](void* data, Index length) {
      return data ? static_cast<const T*>(data) + pair * length : nullptr;
    };
    const PairParameters<T, T> pair_parameters{
        get_row(parameters.k, plan.get_lag_count()), get_row(parameters.alpha, plan.horizon),
        get_row(parameters.beta, plan.lookback), int(plan.lookback), int(plan.horizon)};
    scalings[pair] = pair_parameters.measure_scaling(
        SingleThreadGroup{}, summarize_pair(pair_parameters), 2 * plan.fft.size,
        kMaxAmplification<T>, gradients.alpha, gradients.beta);
  };
  parallel_for(scalings.size(),
               choose_thread_count(scalings.size() * plan.get_lag_count() / 2, thread_count),
               measure_pair);
  return scalings;
}

}  // namespace lk::LK_ISA
