// The arguments and the activation of the lag op's CUDA kernels.
//
// A kernel is a struct with a reference to the arguments and a `run()`.
#pragma once

#include "cuda/thread_block.h"
#include "lag/scaling.h"

namespace lk::gpu {

// lagkernels/ops/lag/cuda/launcher.py packs this. All tensors are contiguous, and null if absent.
struct LagArguments {
  void *x, *k, *alpha, *beta, *bias;
  void *y, *slope;  // backward has the incoming gradient in y
  void *dx, *dk, *dalpha, *dbeta, *dbias;
  char* workspace;
  int* fallback_flag;  // in host memory; set when direct sums replace an FFT

  Index row_count, channel_count;
  // Byte offsets in the workspace.
  Index scalings, twiddles, tables, bias_tables, running_sums, pair_sums, bias_sums, dx_sums;
  Index packed_x, packed_grad, x_exponents, grad_exponents;
  Index pair_sums_size, bias_sums_size;  // values for each span
  int maps_in, maps_out, lookback, horizon;
  int span_count;                     // of rows, in the forward or backward kernel
  int x_span_count, grad_span_count;  // of rows, in packing
  int chunk_row_count;                // for each group of warps, in the tensor-core backward kernel
  Activation activation;

  template <class T>
  LK_HOST_DEVICE T* get_buffer(Index offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }

  LK_HOST_DEVICE Index get_pair_count() const { return channel_count * maps_out * maps_in; }
  LK_HOST_DEVICE int get_lag_count() const { return lookback + horizon - 1; }
  LK_HOST_DEVICE PairScaling* get_scalings() const { return get_buffer<PairScaling>(scalings); }

  template <class T, class Parameter>
  LK_HOST_DEVICE PairParameters<T, Parameter> get_parameters(Index pair) const {
    return {get_row<Parameter>(k, pair, get_lag_count()), get_row<Parameter>(alpha, pair, horizon),
            get_row<Parameter>(beta, pair, lookback), lookback, horizon};
  }

  template <class Element>
  static LK_HOST_DEVICE Element* get_row(void* tensor, Index index, int length) {
    return tensor ? static_cast<Element*>(tensor) + index * length : nullptr;
  }
};

// The base class of all kernels, with the default launch bounds.
struct LagKernel {
  using Arguments = LagArguments;
  static constexpr int kMaxThreads = 256, kMinBlocks = 1;
  const LagArguments& args;
};

// Replaces z by its activation, and returns the slope. As in torch, ReLU passes NaN with slope 1.
template <class T>
LK_HOST_DEVICE T apply_activation(Activation activation, T& z) {
  if (activation == Activation::none) return 1;
  if (activation == Activation::relu) {
    const bool is_inactive = z <= 0;
    z = is_inactive ? 0 : z;
    return is_inactive ? 0 : 1;
  }
  const T probability = T(0.5) + T(0.5) * std::erf(z * T(0.70710678118654752440));
  const T slope = probability + z * std::exp(T(-0.5) * z * z) * T(0.39894228040143267794);
  z *= probability;
  return slope;
}

}  // namespace lk::gpu
