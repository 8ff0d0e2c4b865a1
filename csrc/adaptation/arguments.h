// The arguments of the channel adaptation of TStruct's head; see
// lagkernels/ops/adaptation/reference.py. All tensors are contiguous, and all are float32 or all
// float64.
#pragma once

#include "common/types.h"

namespace lk {

struct AdaptationSizes {
  Index row_count, channel_count, basis_count, rank, output_size;
  Dtype dtype;
};

struct AdaptationArgs : AdaptationSizes {
  int thread_count;
  void *projected, *weights, *up;
  void* y;                            // the output, or in the backward pass its gradient
  void *dprojected, *dweights, *dup;  // each is null if not required
};

}  // namespace lk
