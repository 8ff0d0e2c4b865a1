// One task of a causal convolution: a group of series, one in each SIMD lane, and a slice of their
// blocks. Both routes implement it.
#pragma once

#include "conv/plan.h"
#include "cpu/memory.h"
#include "cpu/row_copy.h"

namespace lk::LK_ISA {

template <class T>
struct ConvTask {
  const ConvPlan& plan;
  const ConvArgs& args;
  const ConvSchedule& schedule;
  Index first_series, series_count;  // within a merged row
  Index first_block, end_block;
  T *k, *bias, *dk, *dbias;  // of the first series; the gradients are this task's partial sums

  // Calls f(row, start, end) for each block, with `row` counting merged rows.
  template <class F>
  void for_each_block(F f) const {
    for (Index block = first_block; block < end_block; block++) {
      const Index row = block / plan.block_count;
      const Index start = block % plan.block_count * plan.block_length;
      if (count_series(row) > 0) f(row, start, std::min(start + plan.block_length, plan.length));
    }
  }

  // The last merged row may be incomplete.
  Index count_series(Index row) const {
    const Index remaining = (args.row_count - row * schedule.row_repeats) * plan.channel_count;
    return std::min(series_count, remaining - first_series);
  }

  TensorRows get_rows(const ConvTensor& tensor, Index row, Index start, Index end) const {
    const auto [row_stride, series_stride, step] = tensor.strides;
    const Index offset =
        row * schedule.row_repeats * row_stride + first_series * series_stride + start * step;
    return {tensor.data, plan.dtype, offset, count_series(row), end - start, series_stride, step};
  }

  TensorRows get_filter_rows(T* data) const {
    return {data, kDtype<T>, 0, series_count, plan.tap_count, plan.tap_count};
  }
};

}  // namespace lk::LK_ISA
