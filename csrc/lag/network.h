// The arguments of one fused pass through RevIN and a chain of lag layers, in float32.
#pragma once

#include "lag/plan.h"

namespace lk {

struct NetworkLayer {
  const LagPlan* plan;
  LagParameters parameters, gradients;  // a gradient is null if not required
};

// The tensors are [windows, channels, steps]. With `target` the pass computes the gradients of the
// mean squared error, and otherwise it writes `forecast`, which is contiguous.
struct NetworkArgs {
  std::vector<NetworkLayer> layers;  // from one map to one map
  Index window_count, channel_count;
  int thread_count;
  const int64_t* window_indices;  // into `history` and `target`; null for 0, 1, 2, ...
  StridedTensor<3> history, target, forecast;
  float variance_scale, eps;  // RevIN's deviation is sqrt(variance_scale * sum of squares + eps)
};

}  // namespace lk
