// The base class of all CPU routes of the lag op.
#pragma once

#include "cpu/memory.h"
#include "cpu/rows.h"
#include "lag/plan.h"

namespace lk::LK_ISA {

template <class T>
class LagPass {
 protected:
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;

  // `count` consecutive rows of one channel.
  struct RowBlock {
    Index channel, row, count;
  };

  LagPass(const LagPlan& plan, Index row_count, int thread_count)
      : plan_(plan), row_count_(row_count), thread_count_(thread_count) {}

  // The block's `length` values from index `start` of `map`.
  TensorRows get_rows(const LagTensor& tensor, RowBlock block, Index length, Index map = 0,
                      Index start = 0) const {
    const auto [row_stride, channel_stride, map_stride, column_stride] = tensor.strides;
    const Index offset = block.row * row_stride + block.channel * channel_stride +
                         map * map_stride + start * column_stride;
    return {tensor.data, plan_.dtype, offset, block.count, length, row_stride, column_stride};
  }

  void prefault_output(const LagTensor& tensor) const {
    prefault_pages(tensor.data, row_count_ * tensor.strides[0] * get_element_bytes(plan_.dtype),
                   thread_count_);
  }

  const LagPlan& plan_;
  const Index row_count_;
  const int thread_count_;
};

}  // namespace lk::LK_ISA
