// The base class of the dense route, which is fastest for short maps. A task builds one channel's
// matrix [maps_in * L, maps_out * H] in its scratch memory, and multiplies a slice of the rows by
// it.
#pragma once

#include "cpu/partial_sums.h"
#include "lag/cpu/block_pass.h"

namespace lk::LK_ISA {

template <class T>
class DensePass : protected BlockPass<T> {
 protected:
  using Base = BlockPass<T>;
  using Base::plan_, Base::row_count_, Base::W;
  using typename Base::RowBlock, typename Base::V;

  DensePass(const LagPlan& plan, const LagParameters& parameters, Index row_count, int thread_count)
      : Base(plan, row_count, thread_count),
        input_size_(plan.get_input_size()),
        output_size_(plan.get_output_size()),
        input_stride_(get_padded_stride<T>(input_size_)),
        output_stride_(get_padded_stride<T>(output_size_)),
        block_rows_(std::clamp<Index>(row_count, 1,
                                      get_max_block_rows(std::max(input_size_, output_size_)))),
        slice_count_(std::clamp<Index>(
            row_count / 24, 1,
            choose_slice_count(row_count, get_tasks_per_channel(plan.channel_count, thread_count),
                               1024, plan.channel_count, thread_count))),
        parameters_(parameters) {}

  // Copies of one channel's parameters, which may be read a vector beyond either end.
  struct ChannelParameters {
    const T *k, *alpha, *beta;
  };

  struct PairPointers {
    const T *diagonal, *alpha, *beta;  // entry (h, l) is alpha[h] * diagonal[h - l] * beta[l]
  };

  Index get_parameters_size() const {
    return (ceil_div(2 * plan_.get_pairs_per_channel() * (plan_.lookback + plan_.horizon), W) + 2) *
           W;
  }

  // Ones replace a null alpha or beta.
  ChannelParameters copy_parameters(Index channel, T* scratch) const {
    store_vector(scratch, V{});
    T* end = scratch + W;
    const auto append_parameter = [&](const void* data, Index length) {
      const Index count = plan_.get_pairs_per_channel() * length;
      data ? std::copy_n(static_cast<const T*>(data) + channel * count, count, end)
           : std::fill_n(end, count, T(1));
      return std::exchange(end, end + count);
    };
    const ChannelParameters parameters{append_parameter(parameters_.k, plan_.get_lag_count()),
                                       append_parameter(parameters_.alpha, plan_.horizon),
                                       append_parameter(parameters_.beta, plan_.lookback)};
    store_vector(end, V{});
    return parameters;
  }

  PairPointers get_pair(const ChannelParameters& parameters, Index m, Index n) const {
    const Index pair = m * plan_.maps_in + n;
    return {parameters.k + pair * plan_.get_lag_count() + plan_.lookback - 1,
            parameters.alpha + pair * plan_.horizon, parameters.beta + pair * plan_.lookback};
  }

  // Builds the matrix with one row per input (forward), or its transpose (backward). A pair's last
  // vector overruns into the columns of a later pair, or into the padding.
  template <bool RowPerInput>
  void build_matrix(const ChannelParameters& parameters, const MatrixView<T> matrix) const {
    const Index L = plan_.lookback, H = plan_.horizon, M = plan_.maps_out, N = plan_.maps_in;
    const Index row_count = RowPerInput ? input_size_ : output_size_,
                column_count = RowPerInput ? output_size_ : input_size_;
    for (Index row = 0; column_count % W && row < row_count; row++)
      store_vector(matrix.get_pointer(row, column_count / W * W), V{});
    for (Index m = 0; m < M; m++) {
      for (Index n = 0; n < N; n++) {
        const auto [diagonal, alpha, beta] = get_pair(parameters, m, n);
        T* destination =
            RowPerInput ? matrix.get_pointer(n * L, m * H) : matrix.get_pointer(m * H, n * L);
        for (Index i = 0; i < (RowPerInput ? L : H); i++, destination += matrix.row_stride) {
          const V scale = broadcast_scalar(RowPerInput ? beta[i] : alpha[i]);
          for (Index j = 0; j < (RowPerInput ? H : L); j += W) {
            store_vector(destination + j,
                         RowPerInput
                             ? load_vector(alpha + j) * load_vector(diagonal + j - i) * scale
                             : scale * reverse_lanes(load_vector(diagonal + i - j - (W - 1))) *
                                   load_vector(beta + j));
          }
        }
      }
    }
  }

  // Calls f(block) for each block of a slice.
  template <class F>
  void for_each_block(Index channel, Index slice, F f) const {
    const Index end = row_count_ * (slice + 1) / slice_count_;
    for (Index row = row_count_ * slice / slice_count_; row < end; row += block_rows_) {
      f(RowBlock{channel, row, std::min(block_rows_, end - row)});
    }
  }

  // A matrix in `memory` for a block of rows. Rows shorter than a vector are contiguous if the
  // tensor's are, so that copies use whole vectors.
  MatrixView<T> get_scratch_matrix(T* memory, Index column_count) const {
    return {memory, column_count < W && plan_.channel_count == 1
                        ? column_count
                        : get_padded_stride<T>(column_count)};
  }

  const Index input_size_, output_size_, input_stride_, output_stride_, block_rows_;
  const Index slice_count_;
  const LagParameters parameters_;

 private:
  static Index get_max_block_rows(Index column_count) {
    return column_count > 512 ? 24 : column_count > 16 ? 96 : 240;
  }
};

}  // namespace lk::LK_ISA
