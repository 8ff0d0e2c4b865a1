// The arguments of TStruct's fused encoder layer; see lagkernels/ops/encoder/reference.py.
// All tensors are contiguous, and all are float32 or all float64.
#pragma once

#include "linear/arguments.h"

namespace lk {

struct EncoderSizes {
  Index series_count, channel_count, patch_count, input_size;
  Index width, hidden_size, router_size, basis_count;
  // The row strides of the saved activations of those four sizes. Each is a multiple of 16.
  Index width_stride, hidden_stride, router_stride, basis_stride;
  bool has_mixer_residual;
  Dtype dtype;
};

struct EncoderArgs : EncoderSizes {
  int thread_count;
  // The weight of `embedding` is null if x is already embedded.
  DenseParameters embedding, router_input, router_output, projection, widen, narrow;
  Dropout mixer_dropout;
  void *x, *prior, *bases;
  void* saved;                 // null in a forward pass without a backward pass
  void* y;                     // the output, or in the backward pass its gradient
  void *dx, *dprior, *dbases;  // each is null if not required
};

}  // namespace lk
