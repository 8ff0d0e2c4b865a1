// The arguments of RevIN's standardization: z = (x - mean) / std for each row, with
// std = sqrt(sum((x - mean)^2) / divisor + eps). All tensors are contiguous, and all are float32 or
// all float64.
#pragma once

#include "common/types.h"

namespace lk {

struct RevinArgs {
  Index row_count, length, divisor;
  double eps;
  Dtype dtype;
  int thread_count;
  void *x, *z, *mean, *std;
};

}  // namespace lk
