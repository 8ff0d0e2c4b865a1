// The lag op by direct sums, in one launch per direction and with no workspace.
//
// It serves small calls. It also follows each FFT route, whose workspace it then gets, and
// overwrites the results of the pairs whose scaling needs it. So the host never reads a parameter.
#pragma once

#include "lag/cuda/arguments.h"

namespace lk::gpu {

// A 64 x 64 tile of a matrix product. Each of 256 threads holds 4 x 4 sums.
template <class T>
struct ProductTile {
  static constexpr int kSize = 64, kDepth = 16;
  static constexpr int kFlushDepth = 256;  // bounds the rounding error of a sum in T
  double totals[4][4] = {};

  // Holds the operands during a product, and is free between products.
  static LK_HOST_DEVICE auto get_shared_tile() {
    __shared__ T tile[kSize][kSize + 1];
    return tile;
  }

  // Adds get_left(i, d) * get_right(j, d) over d < depth. Neighbouring threads load neighbouring d
  // if DepthIsContiguous, and otherwise neighbouring i and j.
  template <bool DepthIsContiguous, class GetLeft, class GetRight>
  LK_HOST_DEVICE void add_product(Index depth, GetLeft get_left, GetRight get_right) {
    const auto left = get_shared_tile(), right = left + kDepth;
    T sums[4][4] = {};
    LK_NO_UNROLL for (Index start = 0; start < depth; start += kDepth) {
      LK_UNROLL for (int part = 0; part < 4; part++) {
        const int index = threadIdx.x + 256 * part;
        const int d = DepthIsContiguous ? index % kDepth : index / kSize;
        const int i = DepthIsContiguous ? index / kDepth : index % kSize;
        left[d][i] = start + d < depth ? get_left(i, start + d) : 0;
        right[d][i] = start + d < depth ? get_right(i, start + d) : 0;
      }
      __syncthreads();
      LK_UNROLL for (int d = 0; d < kDepth; d++) {
        for_each_element(
            [&](int i, int j, int r, int c) { sums[r][c] += left[d][i] * right[d][j]; });
      }
      __syncthreads();
      if ((start + kDepth) % kFlushDepth == 0 || start + kDepth >= depth) {
        for_each_element(
            [&](int, int, int r, int c) { totals[r][c] += sums[r][c], sums[r][c] = 0; });
      }
    }
  }

  // Calls f(i, j, r, c) for this thread's elements: totals[r][c] is element (i, j).
  template <class F>
  static LK_HOST_DEVICE void for_each_element(F f) {
    LK_UNROLL for (int r = 0; r < 4; r++) {
      LK_UNROLL for (int c = 0; c < 4; c++) {
        f(threadIdx.x / 16 + 16 * r, threadIdx.x % 16 + 16 * c, r, c);
      }
    }
  }
};

template <class T, class Element, class Parameter>
struct DirectKernel : LagKernel {
  using Tile = ProductTile<T>;
  static constexpr int kSize = Tile::kSize;

  // Whether any of `count` pairs, `stride` apart, is this kernel's to compute.
  LK_HOST_DEVICE bool must_compute_pairs(Index first, Index stride, Index count) const {
    if (!args.workspace) return true;
    int is_needed = 0;
    for (Index i = threadIdx.x; i < count; i += kMaxThreads) {
      is_needed |= args.get_scalings()[first + i * stride].needs_direct;
    }
    return __syncthreads_or(is_needed);
  }

  LK_HOST_DEVICE bool has_work() const {
    if (!must_compute_pairs(0, 1, args.get_pair_count())) return false;
    if (args.fallback_flag && blockIdx.x == 0 && threadIdx.x == 0) *args.fallback_flag = 1;
    return true;
  }

  LK_HOST_DEVICE Index get_input_offset(Index row, Index channel, int n) const {
    return ((row * args.channel_count + channel) * args.maps_in + n) * args.lookback;
  }

  LK_HOST_DEVICE Index get_output_offset(Index row, Index channel, int m) const {
    return ((row * args.channel_count + channel) * args.maps_out + m) * args.horizon;
  }

  LK_HOST_DEVICE T load_input(Index offset) const {
    return T(static_cast<Element*>(args.x)[offset]);
  }

  // Before the activation.
  LK_HOST_DEVICE T load_gradient(Index offset) const {
    const T gradient = T(static_cast<Element*>(args.y)[offset]);
    return args.slope ? apply_slope(gradient, T(static_cast<Element*>(args.slope)[offset]))
                      : gradient;
  }

  // Computes y or, if Transposed, dx. A task is a tile of rows and positions in one map.
  template <bool Transposed>
  LK_HOST_DEVICE void multiply_rows() const {
    const int out_maps = Transposed ? args.maps_in : args.maps_out;
    const int in_maps = Transposed ? args.maps_out : args.maps_in;
    const int out_length = Transposed ? args.lookback : args.horizon;
    const int in_length = Transposed ? args.horizon : args.lookback;
    const Index column_tiles = ceil_div(out_length, kSize),
                row_tiles = ceil_div(args.row_count, kSize);
    for_each_task(args.channel_count * out_maps * row_tiles * column_tiles, [&](Index task) {
      const int first = task % column_tiles * kSize,
                map = task / column_tiles / row_tiles % out_maps;
      const Index first_row = task / column_tiles % row_tiles * kSize;
      const Index channel = task / column_tiles / row_tiles / out_maps;
      const Index first_pair = channel * out_maps * in_maps + (Transposed ? map : map * in_maps);
      const int pair_stride = Transposed ? out_maps : 1;
      if (!must_compute_pairs(first_pair, pair_stride, in_maps)) return;

      Tile tile;
      LK_NO_UNROLL for (int other = 0; other < in_maps; other++) {
        const auto p = args.get_parameters<T, Parameter>(first_pair + Index(other) * pair_stride);
        const auto get_value = [&](int i, int position) {
          if (first_row + i >= args.row_count) return T(0);
          return Transposed
                     ? load_gradient(get_output_offset(first_row + i, channel, other) + position)
                     : load_input(get_input_offset(first_row + i, channel, other) + position);
        };
        const auto get_weight = [&](int j, int position) {
          if (first + j >= out_length) return T(0);
          const int h = Transposed ? position : first + j, l = Transposed ? first + j : position;
          return p.get_alpha(h) * T(p.k[args.lookback - 1 + h - l]) * p.get_beta(l);
        };
        tile.template add_product<true>(in_length, get_value, get_weight);
      }
      tile.for_each_element([&](int i, int j, int r, int c) {
        if (first_row + i >= args.row_count || first + j >= out_length) return;
        T z = tile.totals[r][c];
        if constexpr (Transposed) {
          static_cast<Element*>(
              args.dx)[get_input_offset(first_row + i, channel, map) + first + j] = z;
        } else {
          if (args.bias)
            z += T(args.get_row<Parameter>(args.bias, channel * out_maps + map,
                                           out_length)[first + j]);
          const T slope = apply_activation(args.activation, z);
          const Index offset = get_output_offset(first_row + i, channel, map) + first + j;
          static_cast<Element*>(args.y)[offset] = z;
          if (args.slope) static_cast<Element*>(args.slope)[offset] = slope;
        }
      });
    });
  }
};

template <class T, class Element, class Parameter>
struct DirectForward : DirectKernel<T, Element, Parameter> {
  LK_HOST_DEVICE void run() const {
    if (this->has_work()) this->template multiply_rows<false>();
  }
};

template <class T, class Element, class Parameter>
struct DirectBackward : DirectKernel<T, Element, Parameter> {
  using Base = DirectKernel<T, Element, Parameter>;
  using Base::args, Base::kSize;
  enum class Gradient { k, alpha, beta, bias };

  LK_HOST_DEVICE void run() const {
    if (!this->has_work()) return;
    // A task is 64 values of one gradient. Those of k, alpha, beta and the bias follow each other.
    const int k_end = ceil_div(args.get_lag_count(), kSize),
              h_tiles = ceil_div(args.horizon, kSize);
    const int alpha_end = k_end + h_tiles, beta_end = alpha_end + ceil_div(args.lookback, kSize);
    for_each_task(args.get_pair_count() * (beta_end + h_tiles), [&](Index task) {
      const Index pair = task / (beta_end + h_tiles);
      const int index = task % (beta_end + h_tiles);
      if (index >= beta_end) return sum_bias_gradient(pair, (index - beta_end) * kSize);
      const bool is_k = index < k_end, is_alpha = !is_k && index < alpha_end;
      const int first = (index - (is_k ? 0 : is_alpha ? k_end : alpha_end)) * kSize;
      sum_gradient(is_k ? Gradient::k : is_alpha ? Gradient::alpha : Gradient::beta, pair, first);
    });
    if (args.dx) this->template multiply_rows<true>();
  }

 private:
  // Sums the gradient of the dense matrix along its diagonals, rows or columns. Four threads share
  // each value.
  LK_HOST_DEVICE void sum_gradient(Gradient kind, Index pair, int first) const {
    const auto matrix = Base::Tile::get_shared_tile();
    const bool is_k = kind == Gradient::k, is_alpha = kind == Gradient::alpha;
    const int length = is_k ? args.get_lag_count() : is_alpha ? args.horizon : args.lookback;
    Parameter* result = args.template get_row<Parameter>(is_k       ? args.dk
                                                         : is_alpha ? args.dalpha
                                                                    : args.dbeta,
                                                         pair, length);
    if (!result || !this->must_compute_pairs(pair, 1, 1)) return;
    const auto p = args.template get_parameters<T, Parameter>(pair);
    const Index channel = pair / args.maps_in / args.maps_out;
    const int m = pair / args.maps_in % args.maps_out, n = pair % args.maps_in,
              local_index = threadIdx.x / 4;

    // A band of 64 diagonals crosses two tiles in each column of tiles.
    const int tile_count = ceil_div(is_k || is_alpha ? args.lookback : args.horizon, kSize) << is_k;
    double total = 0;
    LK_NO_UNROLL for (int t = 0; t < tile_count; t++) {
      const int first_l = is_k ? t / 2 * kSize : is_alpha ? t * kSize : first;
      const int first_h = is_k       ? first - (args.lookback - 1) + first_l + t % 2 * kSize
                          : is_alpha ? first
                                     : t * kSize;
      if (first_h <= -kSize || first_h >= args.horizon) continue;
      const auto has_h = [&](int i) { return unsigned(first_h + i) < unsigned(args.horizon); };
      const auto has_l = [&](int j) { return first_l + j < args.lookback; };
      typename Base::Tile tile;
      tile.template add_product<false>(
          args.row_count,
          [&](int i, Index row) {
            if (!has_h(i)) return T(0);
            return this->load_gradient(this->get_output_offset(row, channel, m) + first_h + i);
          },
          [&](int j, Index row) {
            if (!has_l(j)) return T(0);
            return this->load_input(this->get_input_offset(row, channel, n) + first_l + j);
          });
      tile.for_each_element([&](int i, int j, int r, int c) { matrix[i][j] = tile.totals[r][c]; });
      __syncthreads();
      LK_NO_UNROLL for (int other = threadIdx.x % 4; other < kSize; other += 4) {
        const int i = is_k ? local_index + other - t % 2 * kSize : is_alpha ? local_index : other;
        const int j = is_k || is_alpha ? other : local_index, h = first_h + i, l = first_l + j;
        if (unsigned(i) >= kSize || !has_h(i) || !has_l(j)) continue;
        const T weight = is_k ? p.get_alpha(h) : T(p.k[args.lookback - 1 + h - l]);
        total += matrix[i][j] * weight * (is_k || is_alpha ? p.get_beta(l) : p.get_alpha(h));
      }
      __syncthreads();
    }
    store_total(total, result, first + local_index, length);
  }

  // An FFT route sums this gradient directly too, so it is never replaced.
  LK_HOST_DEVICE void sum_bias_gradient(Index pair, int first) const {
    if (!args.dbias || args.workspace || pair % args.maps_in) return;
    const Index series = pair / args.maps_in;
    const int h = first + threadIdx.x / 4;
    double total = 0;
    for (Index row = threadIdx.x % 4; row < args.row_count && h < args.horizon; row += 4) {
      total += this->load_gradient(
          (row * args.channel_count * args.maps_out + series) * args.horizon + h);
    }
    store_total(total, args.template get_row<Parameter>(args.dbias, series, args.horizon), h,
                args.horizon);
  }

  // Of four neighbouring threads.
  static LK_HOST_DEVICE void store_total(double total, Parameter* result, int index, int length) {
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (threadIdx.x % 4 == 0 && index < length) result[index] = T(total);
  }
};

// Adds the partial sums of an FFT route's spans to those of the first span, in a fixed order. A
// task is 32 values, and each warp takes every eighth span.
template <class T>
struct SumSpans : LagKernel {
  LK_HOST_DEVICE void run() const {
    if (!args.dk && !args.dalpha && !args.dbeta && !args.dbias) return;
    const Index pair_tasks = args.span_count > 1 ? ceil_div(args.pair_sums_size, 32) : 0;
    for_each_task(
        pair_tasks + (args.dbias ? ceil_div(args.bias_sums_size, 32) : 0), [&](Index task) {
          __shared__ T warp_sums[8][32];
          const bool is_bias = task >= pair_tasks;
          const Index size = is_bias ? args.bias_sums_size : args.pair_sums_size;
          const Index index = (is_bias ? task - pair_tasks : task) * 32 + get_lane_index();
          const int span_count = index >= size ? 0
                                 : is_bias     ? args.grad_span_count
                                               : args.span_count;
          T* values = args.get_buffer<T>(is_bias ? args.bias_sums : args.pair_sums);
          T sum = 0;
          for (int span = get_warp_index(); span < span_count; span += 8)
            sum += values[span * size + index];
          warp_sums[get_warp_index()][get_lane_index()] = sum;
          __syncthreads();
          if (get_warp_index() || index >= size) return;
          LK_UNROLL for (int warp = 1; warp < 8; warp++) sum += warp_sums[warp][get_lane_index()];
          values[index] = sum;
        });
  }
};

}  // namespace lk::gpu
