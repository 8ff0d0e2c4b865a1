// The sizes and tables of a causal convolution, which depend on neither its data nor its batch.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "common/strided_tensor.h"
#include "fft/plan.h"

namespace lk {

enum class ConvRoute { fft, direct };

// How one call is divided. SIMD lanes hold consecutive series, and `row_repeats` rows count as one
// row of more channels, so that few channels still fill the lanes. A task takes one group of lanes
// through one slice of the blocks of all rows.
struct ConvSchedule {
  ConvRoute route;
  Index row_repeats, group_count, slice_count;
  int thread_count;
};

struct ConvPlan {
  ConvPlan(Index channel_count, Index length, Index tap_count, Dtype dtype,
           std::optional<ConvRoute> forced_route);

  // `can_merge_rows` tells whether the series of consecutive rows are evenly spaced in memory.
  ConvSchedule create_schedule(Index row_count, int lane_count, int max_threads, bool is_backward,
                               bool can_merge_rows) const;

  Index channel_count, length, tap_count;
  Dtype dtype;                            // of x, y and their gradients
  std::optional<ConvRoute> forced_route;  // or the cheaper one for each call
  Index block_length, block_count;        // one transform gives `block_length` steps of a series
  double transform_cycles;
  FftPlan fft;
  std::array<std::vector<int32_t>, 2> slots;  // FftPlan::get_slot, for up to N values and for more
};

using ConvTensor = StridedTensor<3>;  // [rows, channels, length]

// Parameters and their gradients are contiguous, in the type to compute in. `result` is y in
// forward and dx in backward, and contiguous. A gradient that is not needed is null.
struct ConvArgs {
  Index row_count;
  int thread_count;
  bool is_backward;
  ConvTensor x, grad, result;
  void *k, *bias, *dk, *dbias;
};

}  // namespace lk
