// The base class of the passes for few rows, which partition the pairs of maps instead of the rows.
//
// A thread takes a slice: a contiguous range of groups of pairs, of any channels. It reads padded
// copies of x and the gradient, and adds to its own partial sums of y or dx.
#pragma once

#include "cpu/partial_sums.h"
#include "lag/cpu/block_pass.h"

namespace lk::LK_ISA {

template <class T>
class PairSlicePass : protected BlockPass<T> {
 protected:
  using Base = BlockPass<T>;
  using Base::plan_, Base::row_count_, Base::thread_count_;

  // The input or the output maps. `map` below counts those of all channels.
  struct MapLayout {
    Index map_count, length;
    bool is_output;
  };

  PairSlicePass(const LagPlan& plan, const LagArgs& args, Index group_size, int thread_count)
      : Base(plan, args.row_count, thread_count),
        parameters_(args.parameters),
        pair_count_(plan.channel_count * plan.get_pairs_per_channel()),
        group_size_(group_size),
        group_count_(ceil_div(pair_count_, group_size)),
        slice_count_(std::min<Index>(thread_count, group_count_)),
        stride_(get_padded_stride<T>(std::max(plan.lookback, plan.horizon))),
        input_{plan.maps_in, plan.lookback, false},
        output_{plan.maps_out, plan.horizon, true} {}

  Index get_map_index(const MapLayout& layout, Index pair) const {
    if (layout.is_output) return pair / plan_.maps_in;
    return pair / plan_.get_pairs_per_channel() * plan_.maps_in + pair % plan_.maps_in;
  }

  // In a copy of the maps, which is [channels * maps, rows, padded length].
  Index get_offset(const MapLayout& layout, Index map, Index row) const {
    return (map * row_count_ + row) * get_padded_stride<T>(layout.length);
  }

  TensorRows get_map(const LagTensor& tensor, const MapLayout& layout, Index row, Index map) const {
    return this->get_rows(tensor, {map / layout.map_count, row, 1}, layout.length,
                          map % layout.map_count);
  }

  Buffer<T> copy_maps(const LagTensor& tensor, const MapLayout& layout,
                      const LagTensor& slope) const {
    const Index map_count = plan_.channel_count * layout.map_count;
    Buffer<T> copy(get_offset(layout, map_count, 0));
    parallel_for(map_count * row_count_, thread_count_, [&](Index task, int) {
      const Index map = task / row_count_, row = task % row_count_;
      const MatrixView<T> values{copy.get_part() + get_offset(layout, map, row), 0};
      copy_rows(get_map(tensor, layout, row, map), values);
      if (slope.data) apply_slopes(values, get_map(slope, layout, row, map));
    });
    return copy;
  }

  Index get_first_group(Index slice) const { return group_count_ * slice / slice_count_; }

  // A slice has partial sums for the channels that its pairs belong to.
  std::pair<Index, Index> get_channel_range(Index slice) const {
    const Index pairs = plan_.get_pairs_per_channel();
    return {
        get_first_group(slice) * group_size_ / pairs,
        std::min(ceil_div(get_first_group(slice + 1) * group_size_, pairs), plan_.channel_count)};
  }

  // Consecutive slices share at most one channel, so each one's sums are shifted by a channel.
  Buffer<T> allocate_partials(const MapLayout& layout) const {
    return Buffer<T>(
        get_offset(layout, (plan_.channel_count + slice_count_) * layout.map_count, 0));
  }
  T* get_partials(const Buffer<T>& partials, const MapLayout& layout, Index slice) const {
    return partials.get_part() + get_offset(layout, slice * layout.map_count, 0);
  }

  // Returns the slice's partial sums, which are indexed like a copy of all maps.
  T* clear_partials(const Buffer<T>& partials, const MapLayout& layout, Index slice) const {
    T* slice_partials = get_partials(partials, layout, slice);
    const auto [first_channel, end_channel] = get_channel_range(slice);
    fill_zeros(slice_partials + get_offset(layout, first_channel * layout.map_count, 0),
               get_offset(layout, (end_channel - first_channel) * layout.map_count, 0));
    return slice_partials;
  }

  // Stores the activation of the sum of `partials` and the bias.
  void store_output(const LagForwardArgs& args, const Buffer<T>& partials, Dtype bias_dtype) const {
    reduce_partials(partials, output_, [&](Index row, Index map, MatrixView<T> y) {
      if (parameters_.bias) {
        combine_rows(y, get_parameter_row(parameters_.bias, bias_dtype, map, plan_.horizon),
                     [](Vec<T> sum, Vec<T> bias) LK_LAMBDA { return sum + bias; });
      }
      this->activate_and_store(y, get_map(args.y, output_, row, map), y.get_submatrix(1, 0),
                               get_map(args.slope, output_, row, map));
    });
  }

  // Stores the sum of `partials` to dx, and the sum of the rows of `g` to the bias gradient.
  // Overwrites `g`, and requires at least one row.
  void store_dx_and_dbias(const LagBackwardArgs& args, const Buffer<T>& partials,
                          const Buffer<T>& g, Dtype bias_dtype) const {
    if (args.dx.data) {
      reduce_partials(partials, input_, [&](Index row, Index map, MatrixView<T> dx) {
        store_rows(dx, get_map(args.dx, input_, row, map));
      });
    }
    for (Index map = 0; args.gradients.bias && map < plan_.channel_count * plan_.maps_out; map++) {
      T* total = g.get_part() + get_offset(output_, map, 0);
      for (Index row = 1; row < row_count_; row++)
        add_array(total, g.get_part() + get_offset(output_, map, row), plan_.horizon);
      store_rows(MatrixView<T>{total, 0},
                 get_parameter_row(args.gradients.bias, bias_dtype, map, plan_.horizon));
    }
  }

  static TensorRows get_parameter_row(void* parameter, Dtype dtype, Index index, Index length) {
    return {parameter, dtype, index * length, 1, length, length};
  }

  const LagParameters parameters_;
  const Index pair_count_, group_size_, group_count_, slice_count_, stride_;
  const MapLayout input_, output_;

 private:
  // Calls store(row, map, total), where `total` has a spare second row.
  template <class Store>
  void reduce_partials(const Buffer<T>& partials, const MapLayout& layout, Store store) const {
    const Index task_count = plan_.channel_count * layout.map_count * row_count_;
    const Buffer<T> totals(2 * stride_, slice_count_);
    parallel_for(task_count, slice_count_, [&](Index task, int thread_index) {
      const Index map = task / row_count_, row = task % row_count_,
                  channel = map / layout.map_count;
      const MatrixView<T> total{totals.get_part(thread_index), stride_};
      fill_zeros(total.data, get_padded_stride<T>(layout.length));
      for (Index slice = 0; slice < slice_count_; slice++) {
        const auto [first_channel, end_channel] = get_channel_range(slice);
        if (channel < first_channel || channel >= end_channel) continue;
        add_array(total.data, get_partials(partials, layout, slice) + get_offset(layout, map, row),
                  layout.length);
      }
      store(row, map, total);
    });
  }
};

}  // namespace lk::LK_ISA
