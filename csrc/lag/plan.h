// The plan of the CPU lag op, which is independent of the data and the row count, and the arguments
// of a call.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/strided_tensor.h"
#include "fft/plan.h"

namespace lk {

enum class LagRoute { fft, dense, thin };

struct LagSizes {
  Index channel_count, maps_in, maps_out, lookback, horizon;

  Index get_lag_count() const { return lookback + horizon - 1; }
  Index get_pairs_per_channel() const { return maps_out * maps_in; }
  Index get_input_size() const { return maps_in * lookback; }
  Index get_output_size() const { return maps_out * horizon; }

  // The thin route vectorizes along the longer of lookback and horizon. The short size counts all
  // maps of the other side.
  bool has_long_output() const { return horizon >= lookback; }
  Index get_short_size() const { return has_long_output() ? get_input_size() : get_output_size(); }
};

// The layout of a row in an FFT tile: value p is at slots[p], and the other slots are padding.
struct TileLayout {
  Index size = 0;
  std::vector<int32_t> slots;
};

struct RouteChoice {
  LagRoute route;
  int thread_count;
  double elapsed_cycles;  // estimated
  // Whether it is the route's variant for few rows: the FFT with a pair in each SIMD lane, or the
  // thin route by direct sums.
  bool partitions_pairs = false;
};

// The maximum sizes of one thin-route step: rows of x, columns of one long map, and rows of the
// weight panel.
struct ThinBlockSizes {
  Index row_count, column_count, panel_row_count;
};

struct LagArgs;

struct LagPlan : LagSizes {
  LagPlan(const LagSizes& sizes, Activation activation, Dtype dtype,
          std::optional<LagRoute> forced_route);

  // Returns `forced_route` if set, and otherwise the route with the lowest estimated cost. Never
  // returns the FFT unless `allows_fft`.
  RouteChoice choose_route(const LagArgs& args, int lane_count, bool is_backward,
                           bool allows_fft) const;

  ThinBlockSizes choose_thin_block_sizes(Index row_count, bool is_transposed) const;

  // On the FFT route a pair's parameters, and its gradients, are laid out as [kernel, beta, alpha].
  Index get_beta_start() const { return kernel_layout.size; }
  Index get_alpha_start() const { return kernel_layout.size + input_layout.size; }
  Index get_pair_size() const {
    return kernel_layout.size + input_layout.size + output_layout.size;
  }
  // Of one channel: all pairs, then the bias of each output map.
  Index get_gradient_size() const {
    return get_pairs_per_channel() * get_pair_size() + maps_out * output_layout.size;
  }

  Activation activation;
  Dtype dtype;  // of x, y, the slope, and their gradients
  std::optional<LagRoute> forced_route;
  double pair_cycles;  // estimated, for one pair and one tile, forward
  TileLayout kernel_layout, input_layout, output_layout;
  FftPlan fft;
};

using LagTensor = StridedTensor<4>;  // [rows, channels, maps, length]

// Contiguous. All but k may be null.
struct LagParameters {
  void *k, *alpha, *beta, *bias;
};

struct LagArgs {
  Index row_count;
  int thread_count;
  bool has_half_parameters;  // and half-precision gradients of them
  LagTensor x;
  LagParameters parameters;
};

struct LagForwardArgs : LagArgs {
  LagTensor y, slope;  // contiguous; slope is null unless backward requires it
};

struct LagBackwardArgs : LagArgs {
  LagTensor grad, slope;
  LagTensor dx;             // contiguous; null if not required
  LagParameters gradients;  // each is null if not required
};

}  // namespace lk
