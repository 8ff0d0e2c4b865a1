#include "conv/plan.h"

#include <stdexcept>
#include <string>

#include "cpu/parallel.h"

namespace lk {
namespace {

constexpr Index kMaxLength = Index(1) << 29;  // so that a slot fits 32 bits
constexpr Index kMaxSliceBlocks = 256;        // bounds the rounding error of a task's sums
constexpr double kMoveCycles = 6;             // to transpose one vector into or out of a tile

}  // namespace

ConvPlan::ConvPlan(Index channel_count, Index length, Index tap_count, Dtype dtype,
                   std::optional<ConvRoute> forced_route)
    : channel_count(channel_count),
      length(length),
      tap_count(tap_count),
      dtype(dtype),
      forced_route(forced_route) {
  if (length > kMaxLength) {
    throw std::invalid_argument("L is " + std::to_string(length) + "; expected at most 2^29");
  }
  // Overlap-save: short blocks stay in the cache, but each repeats tap_count - 1 inputs.
  FftChoice best{};
  double best_cycles = std::numeric_limits<double>::infinity();
  for (Index count = 1; count == 1 || length / count >= std::max<Index>(tap_count / 2, 32);
       count += ceil_div(count, 3)) {
    const Index steps = ceil_div(length, count), points = ceil_div(steps + tap_count - 1, 2);
    FftChoice choice = choose_cpu_fft(points);
    choice.cycles *= 0.5 + points / (points + 4096.0);  // for one direction, with cache misses
    const double moves = 2 * length + (count - 1) * tap_count;
    const double cycles = (2 * count + 0.5) * choice.cycles + kMoveCycles * moves;
    if (cycles < best_cycles) best = choice, best_cycles = cycles, block_length = steps;
  }
  block_count = ceil_div(length, block_length);
  transform_cycles = best.cycles;
  fft = FftPlan(best.radices, dtype == Dtype::float64);
  for (const bool has_upper_half : {false, true}) {
    for (Index p = 0; p < fft.size << has_upper_half; p++)
      slots[has_upper_half].push_back(fft.get_slot(p, has_upper_half));
  }
}

ConvSchedule ConvPlan::create_schedule(Index row_count, int lane_count, int max_threads,
                                       bool is_backward, bool can_merge_rows) const {
  const double passes = 2 + is_backward;
  const double block_cycles = passes * (transform_cycles + kMoveCycles * block_length);
  const double filter_cycles = (passes - 1) * (transform_cycles + kMoveCycles * tap_count);
  Index row_repeats = 1;
  double cycles = std::numeric_limits<double>::infinity();
  for (Index repeats = 1; repeats <= (can_merge_rows ? lane_count : 1); repeats++) {
    const double estimate =
        ceil_div(repeats * channel_count, lane_count) *
        (filter_cycles + ceil_div(row_count, repeats) * block_count * block_cycles);
    if (estimate < 0.9 * cycles) cycles = estimate, row_repeats = repeats;
  }
  const double direct_cycles = (passes - 1) * row_count * channel_count *
                               (ceil_div(length, 4 * lane_count) * 4 * (1.2 * tap_count + 6) + 40 +
                                8 * is_backward * tap_count);
  const ConvRoute selected =
      forced_route.value_or(direct_cycles < cycles ? ConvRoute::direct : ConvRoute::fft);
  const int thread_count =
      choose_thread_count(selected == ConvRoute::direct ? direct_cycles : cycles, max_threads);

  const Index group_count = ceil_div(row_repeats * channel_count, lane_count);
  const Index blocks = ceil_div(row_count, row_repeats) * block_count;
  // Each slice transforms the filter again, so there are only enough to balance the threads.
  const bool is_balanced = group_count % thread_count == 0 || group_count >= 4 * thread_count;
  const Index slice_count = std::max(is_balanced ? 1 : std::min<Index>(thread_count, blocks),
                                     is_backward ? ceil_div(blocks, kMaxSliceBlocks) : 1);
  return {selected, row_repeats, group_count, std::max<Index>(slice_count, 1), thread_count};
}

}  // namespace lk
