// The arguments of the fused linear layer: y = residual + dropout(activation(x weight' + bias)).
// All tensors are contiguous, and all are float32 or all float64.
#pragma once

#include "common/types.h"

namespace lk {

// The parameters of dropout(activation(x weight' + bias)), and their gradients.
struct DenseParameters {
  Index input_size, output_size;
  Activation activation;
  Dropout dropout;
  void *weight, *bias;    // the bias may be null
  void *dweight, *dbias;  // each is null if not required
};

struct LinearSizes {
  Index row_count, input_size, output_size;
  Activation activation;
  Dtype dtype;
};

struct LinearArgs : LinearSizes {
  int thread_count;
  void *x, *weight;
  Dropout dropout;
  void* slope;  // activation slope times dropout mask; null if no activation or no backward
};

struct LinearForwardArgs : LinearArgs {
  void *bias, *residual, *y;  // the first two may be null
};

struct LinearBackwardArgs : LinearArgs {
  void *grad, *dx, *dweight, *dbias;  // each gradient is null if not required
};

}  // namespace lk
