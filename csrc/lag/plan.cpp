#include "lag/plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cpu/parallel.h"

namespace lk {
namespace {

constexpr Index kMaxLags = Index(1) << 30;  // so that a slot fits 32 bits
constexpr double kMaxDenseBytes = 4 << 20;  // of a thread's matrix
// These bound the length, and so the rounding error, of the thin route's float sums.
constexpr double kMaxThinRowSize = 1 << 20, kMaxThinPanels = 256;
constexpr Index kMaxDirectTerms = 256, kMaxDirectRows = 8;

template <class GetSlot>
TileLayout create_layout(Index length, Index size, GetSlot get_slot) {
  TileLayout result{size, std::vector<int32_t>(length)};
  for (Index p = 0; p < length; p++) result.slots[p] = int32_t(get_slot(p));
  return result;
}

TileLayout create_fft_layout(Index length, const FftPlan& fft) {
  const bool has_upper_half = length > fft.size;
  return create_layout(length, (has_upper_half ? 2 : 1) * fft.size,
                       [&](Index p) { return fft.get_slot(p, has_upper_half); });
}

// Estimates the cycles of each route for one channel, as a sum of operation counts times their
// cycles. Those are a least-squares fit to timings of 2,400 random shapes on Zen 3 with AVX2.
class RouteCostModel {
 public:
  RouteCostModel(const LagPlan& plan, const LagArgs& args, int lane_count, bool is_backward)
      : plan_(plan),
        args_(args),
        lane_count_(lane_count),
        is_backward_(is_backward),
        row_count_(args.row_count),
        pair_count_(plan.get_pairs_per_channel()),
        input_size_(plan.get_input_size()),
        output_size_(plan.get_output_size()),
        long_length_(std::max(plan.lookback, plan.horizon)),
        converted_vectors_(args.has_half_parameters * pair_count_ * (plan.lookback + plan.horizon) /
                           lane_count) {}

  RouteChoice choose_fft_variant() const {
    const bool has_few_rows = row_count_ > 0 && row_count_ < lane_count_;
    return has_few_rows ? choose_faster(estimate_fft(), estimate_pair_lanes()) : estimate_fft();
  }

  RouteChoice choose_thin_variant() const {
    const bool has_short_sums = std::min(plan_.lookback, plan_.horizon) <= kMaxDirectTerms &&
                                std::max(plan_.maps_in, plan_.maps_out) <= kMaxDirectTerms;
    const bool allows_direct = row_count_ > 0 && row_count_ <= kMaxDirectRows && has_short_sums;
    return allows_direct ? choose_faster(estimate_thin(), estimate_direct()) : estimate_thin();
  }

  RouteChoice estimate_dense() const {
    const double input_vectors = count_vectors(plan_.get_input_size()),
                 output_vectors = count_vectors(plan_.get_output_size());
    const double matrix_vectors =
        input_size_ * output_vectors + is_backward_ * output_size_ * input_vectors;
    const double max_vectors = std::max(input_vectors, output_vectors);
    const bool multiplies_column = output_size_ == 1 && input_size_ <= 256 && !is_backward_;
    const bool defeats_prefetching =
        args_.x.is_transposed() && input_size_ > 24 && row_count_ * input_vectors > 32768;
    const double row_cycles =
        sum_costs({{multiplies_column ? 0 : matrix_vectors, 0.52, 0.55},
                   {defeats_prefetching * input_size_, 1, 2},
                   {max_vectors > 256 ? max_vectors : 0, 1.9, 4.4},  // a block exceeds the cache
                   {input_vectors + output_vectors, 3.3, 5.8}});
    const double matrix_cycles =
        sum_costs({{matrix_vectors, 1.6, 6.2},
                   {std::max(matrix_vectors - 16384, 0.0), 1.3, 2.7},
                   {pair_count_ * plan_.lookback * count_vectors(plan_.horizon), 2.1, 3.4},
                   {pair_count_ * plan_.lookback, 3.8, 22},
                   {pair_count_ * plan_.horizon, 1.4, 12},
                   {pair_count_, 0, 14},
                   {1, 170, 760}});
    // Each slice of the rows builds the matrix again.
    const Index slice_count = std::clamp<Index>(
        args_.row_count / 24, 1, std::max<Index>(args_.thread_count / plan_.channel_count, 1));
    return create_choice(LagRoute::dense, row_count_ * row_cycles + slice_count * matrix_cycles,
                         plan_.channel_count * slice_count,
                         sum_costs({{converted_vectors_, 8.2, 22}}));
  }

  static RouteChoice choose_faster(RouteChoice a, RouteChoice b) {
    return b.elapsed_cycles < a.elapsed_cycles ? b : a;
  }

 private:
  struct CostTerm {
    double count, forward_cycles, backward_cycles;
  };

  double sum_costs(std::initializer_list<CostTerm> terms) const {
    double cycles = 0;
    for (const CostTerm& term : terms)
      cycles += term.count * (is_backward_ ? term.backward_cycles : term.forward_cycles);
    return cycles;
  }

  double count_vectors(Index length) const { return ceil_div(length, lane_count_); }

  // Both cycle counts are for one channel. `task_count` is for all, and limits the threads.
  RouteChoice create_choice(LagRoute route, double parallel_cycles, Index task_count,
                            double serial_cycles, bool partitions_pairs = false) const {
    const double cycles = plan_.channel_count * parallel_cycles;
    const int thread_count = choose_thread_count(cycles, args_.thread_count);
    const double speedup = std::clamp<Index>(task_count, 1, thread_count);
    return {route, thread_count, cycles / speedup + plan_.channel_count * serial_cycles,
            partitions_pairs};
  }

  // The cost of a whole call, as a count for one channel.
  double get_call_share() const { return 1.0 / plan_.channel_count; }

  RouteChoice estimate_fft() const {
    const double tile_count = count_vectors(args_.row_count),
                 transform_cycles = pair_count_ * plan_.pair_cycles;
    const double tile_cycles = sum_costs({{transform_cycles, 1, 2.4},
                                          {pair_count_, 69, 230},
                                          {input_size_ + output_size_, 4.8, 9.9},
                                          {1, 120, 28}});
    const double table_cycles = sum_costs(
        {{transform_cycles / std::min<double>(lane_count_, plan_.channel_count * pair_count_), 0.83,
          1.7},
         {pair_count_ * (plan_.input_layout.size + plan_.output_layout.size), 2.9, 14},
         {pair_count_, 180, 0},
         {1, 41, 460}});
    return create_choice(
        LagRoute::fft, tile_count * tile_cycles + table_cycles,
        plan_.channel_count * Index(tile_count) * (is_backward_ ? plan_.maps_in : plan_.maps_out),
        sum_costs({{converted_vectors_, 8.2, 22}, {get_call_share(), 2400, 5000}}));
  }

  RouteChoice estimate_pair_lanes() const {
    const double group_count = count_vectors(plan_.channel_count * plan_.get_pairs_per_channel());
    const double group_cycles = sum_costs({{row_count_ * plan_.pair_cycles, 1.1, 2.5},
                                           {plan_.pair_cycles, 0.86, 1.7},
                                           {double(plan_.lookback + plan_.horizon), 14, 24}});
    const double move_cycles =
        sum_costs({{row_count_ * pair_count_, 120, 150},
                   {pair_count_, 74, 130},
                   {row_count_ * (input_size_ + output_size_) / lane_count_, 15, 20},
                   {1, 170, 200}});
    return create_choice(
        LagRoute::fft, group_count * group_cycles / plan_.channel_count + move_cycles,
        Index(group_count),
        sum_costs({{converted_vectors_, 9.4, 21}, {get_call_share(), 2100, 3000}}), true);
  }

  RouteChoice estimate_thin() const {
    const bool has_long_output = plan_.has_long_output(), is_transposed = args_.x.is_transposed();
    const ThinBlockSizes sizes = plan_.choose_thin_block_sizes(args_.row_count, is_transposed);
    const double short_size = plan_.get_short_size(),
                 map_count = has_long_output ? plan_.maps_out : plan_.maps_in;
    const double vector_count = map_count * count_vectors(long_length_),
                 range_count = map_count * ceil_div(long_length_, sizes.column_count);
    const double window_count = pair_count_ / map_count + short_size / sizes.panel_row_count;
    const double row_cycles =
        sum_costs({{short_size * vector_count, 0.52, 1.1},
                   {short_size * range_count, has_long_output ? 0 : 3.3, 2.4},
                   {vector_count + short_size / lane_count_, 3.3, 4.7},
                   {range_count, 9.3, 28},
                   {is_transposed && !has_long_output ? vector_count : 0, 0.91, 0.71}});
    const double block_cycles = sum_costs({{vector_count * short_size, 1.4, 8.7},
                                           {vector_count * window_count, 3.1, 15},
                                           {range_count * short_size, 8.2, 15},
                                           {range_count * window_count, 55, 150}});
    const double task_count = std::max(is_backward_ ? map_count : range_count, row_count_ / 4);
    return create_choice(LagRoute::thin,
                         row_count_ * row_cycles +
                             ceil_div(args_.row_count, sizes.row_count) * block_cycles +
                             sum_costs({{1, 320, 630}}),
                         Index(plan_.channel_count * task_count),
                         sum_costs({{converted_vectors_, 8.8, 23}, {get_call_share(), 700, 1000}}));
  }

  RouteChoice estimate_direct() const {
    const bool has_long_output = plan_.has_long_output();
    const double short_length = std::min(plan_.lookback, plan_.horizon),
                 vector_count = count_vectors(long_length_);
    const double pair_cycles =
        sum_costs({{row_count_ * short_length * vector_count, 0.49, 2},
                   {short_length * vector_count, 0.44, 0.71},
                   {short_length > 1 || has_long_output ? row_count_ * vector_count : 0, 2.3, 1.2},
                   {vector_count, 4, 15},
                   {row_count_ * short_length, has_long_output ? 0 : 3.5, 15},
                   {row_count_, 4.1, 55},
                   {1, 140, 160}});
    const double move_cycles =
        sum_costs({{row_count_ * (input_size_ + output_size_) / lane_count_, 7.3, 11},
                   {row_count_ * (plan_.maps_in + plan_.maps_out), 89, 44},
                   {1, 19, 130}});
    return create_choice(LagRoute::thin, pair_count_ * pair_cycles + move_cycles,
                         plan_.channel_count * plan_.get_pairs_per_channel(),
                         sum_costs({{get_call_share(), 1700, 3000}}), true);
  }

  const LagPlan& plan_;
  const LagArgs& args_;
  const int lane_count_;
  const bool is_backward_;
  const double row_count_, pair_count_, input_size_, output_size_;
  const Index long_length_;
  const double converted_vectors_;  // of half-precision parameters
};

}  // namespace

LagPlan::LagPlan(const LagSizes& sizes, Activation activation, Dtype dtype,
                 std::optional<LagRoute> forced_route)
    : LagSizes(sizes), activation(activation), dtype(dtype), forced_route(forced_route) {
  if (get_lag_count() > kMaxLags) {
    throw std::invalid_argument("k has " + std::to_string(get_lag_count()) +
                                " lags; expected at most 2^30");
  }
  const FftChoice choice = choose_cpu_fft(ceil_div(get_lag_count(), 2));
  pair_cycles = choice.cycles;
  fft = FftPlan(choice.radices, dtype == Dtype::float64);
  input_layout = create_fft_layout(lookback, fft);
  output_layout = create_fft_layout(horizon, fft);
  // Lag L-1+d belongs at power d, and the negative powers wrap around to the end.
  const Index period = 2 * fft.size;
  kernel_layout = create_layout(get_lag_count(), period, [&](Index p) {
    return fft.get_slot((p - (lookback - 1) + period) % period, true);
  });
}

ThinBlockSizes LagPlan::choose_thin_block_sizes(Index row_count, bool is_transposed) const {
  const Index values_per_kb = dtype == Dtype::float64 ? 128 : 256;
  // With few rows the weight panel has little reuse, so it must stay in the L1 cache. With a small
  // short size x has little reuse, so it must be read in long contiguous ranges.
  ThinBlockSizes sizes{96, values_per_kb, 96};
  if (get_short_size() <= 8) sizes = {24, 8 * values_per_kb, 8};
  if (is_transposed && !has_long_output()) sizes = {512, values_per_kb / 4, 96};
  if (row_count <= 8) sizes = {8, 2 * values_per_kb, 12};
  if (row_count <= 8 && std::min(lookback, horizon) <= 3) sizes = {8, 8 * values_per_kb, 3};
  // Split into equal ranges of whole vectors, for any vector size.
  const Index length = std::max(lookback, horizon), alignment = values_per_kb / 16;
  const Index column_count =
      ceil_div(length, ceil_div(length, sizes.column_count) * alignment) * alignment;
  return {std::clamp<Index>(row_count, 1, sizes.row_count), column_count,
          std::min(get_short_size(), sizes.panel_row_count)};
}

RouteChoice LagPlan::choose_route(const LagArgs& args, int lane_count, bool is_backward,
                                  bool allows_fft) const {
  const RouteCostModel costs(*this, args, lane_count, is_backward);
  if (forced_route == LagRoute::dense) return costs.estimate_dense();
  if (forced_route == LagRoute::thin) return costs.choose_thin_variant();
  // The thin route supports all sizes in bounded memory.
  RouteChoice best = allows_fft ? costs.choose_fft_variant() : costs.choose_thin_variant();
  if (forced_route && allows_fft) return best;
  const double dense_bytes = double(get_input_size()) * ceil_div(get_output_size(), lane_count) *
                             lane_count * std::max<Index>(get_element_bytes(dtype), 4);
  if (dense_bytes <= kMaxDenseBytes) best = costs.choose_faster(best, costs.estimate_dense());
  const bool has_short_sums =
      get_input_size() + get_output_size() <= kMaxThinRowSize &&
      get_short_size() <=
          kMaxThinPanels * choose_thin_block_sizes(args.row_count, false).panel_row_count;
  return has_short_sums ? costs.choose_faster(best, costs.choose_thin_variant()) : best;
}

}  // namespace lk
