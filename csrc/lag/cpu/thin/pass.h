// The base class of the thin route, for maps that are long on one side only, and for few rows.
//
// It builds the weight matrix one panel at a time, just before its use, vectorized along the long
// side. A panel's rows are indices of the short side, and its columns are a range of one long map.
// Short to long is a matrix product, and long to short uses dot products.
#pragma once

#include "cpu/dot_products.h"
#include "cpu/partial_sums.h"
#include "lag/cpu/block_pass.h"

namespace lk::LK_ISA {

template <class T>
class ThinPass : protected BlockPass<T> {
 protected:
  using Base = BlockPass<T>;
  using Base::plan_, Base::row_count_, Base::thread_count_, Base::W;
  using typename Base::RowBlock, typename Base::V;

  struct Side {
    Index map_count, length;
    void* LagParameters::* scale;
  };

  struct ColumnRange {
    Index map, start, count;

    Index get_vector_count() const { return ceil_div(count, W); }
  };

  // The indices [first, end) of one short map, which start at `row` of a panel.
  struct PanelRows {
    Index pair, map, first, end, row;

    Index get_count() const { return end - first; }
  };

  // Partitions each channel into `slice_count_` slices of rows, or else into `part_count_` parts of
  // the long side. If `needs_whole_maps`, no map is split between parts.
  ThinPass(const LagPlan& plan, const LagParameters& parameters, const LagTensor& x,
           Index row_count, int thread_count, bool needs_whole_maps)
      : Base(plan, row_count, thread_count),
        has_long_output_(plan.has_long_output()),
        long_side_(get_side(plan, has_long_output_)),
        short_side_(get_side(plan, !has_long_output_)),
        short_size_(plan.get_short_size()),
        block_sizes_(plan.choose_thin_block_sizes(row_count, x.is_transposed())),
        long_stride_(get_padded_stride<T>(block_sizes_.column_count)),
        short_stride_(get_padded_stride<T>(short_size_)),
        ranges_per_map_(ceil_div(long_side_.length, block_sizes_.column_count)),
        unit_count_(long_side_.map_count * (needs_whole_maps ? 1 : ranges_per_map_)),
        parameters_(parameters) {
    const Index task_count = get_tasks_per_channel(plan.channel_count, thread_count);
    if (row_count <= block_sizes_.row_count &&
        (row_count < 12 || unit_count_ % task_count == 0 || unit_count_ > 4 * task_count)) {
      part_count_ = std::min(unit_count_, task_count);
    } else {
      slice_count_ = std::min(
          ceil_div(row_count, 4),
          choose_slice_count(row_count, task_count, 1024, plan.channel_count, thread_count));
    }
  }

  struct TaskContext {
    Index slice, part;
    int thread_index;
    bool is_first_block;     // of its slice
    Index dot_buffer_index;  // which part of `allocate_dot_totals` it adds to
  };

  // Calls f(block, context), then on_block_end(block, first dot_buffer_index, thread_index) after
  // all parts of the block. The blocks of one slice and part, at least one, run in order on one
  // thread.
  template <class F, class OnBlockEnd>
  void for_each_block(F f, OnBlockEnd on_block_end) const {
    parallel_for(
        plan_.channel_count * slice_count_ * part_count_, thread_count_,
        [&](Index task, int thread_index) {
          const Index part = task % part_count_, slice = task / part_count_ % slice_count_;
          const Index first = row_count_ * slice / slice_count_,
                      count = row_count_ * (slice + 1) / slice_count_ - first;
          const Index block_count = std::max<Index>(ceil_div(count, block_sizes_.row_count), 1);
          for (Index i = 0; i < block_count; i++) {
            const Index row = count * i / block_count, end = count * (i + 1) / block_count;
            const RowBlock block{task / part_count_ / slice_count_, first + row, end - row};
            f(block, TaskContext{slice, part, thread_index, i == 0,
                                 part_count_ > 1 ? task : thread_index});
            if (part_count_ == 1) on_block_end(block, thread_index, thread_index);
          }
        });
    if (part_count_ == 1) return;
    parallel_for(plan_.channel_count, thread_count_, [&](Index channel, int thread_index) {
      on_block_end(RowBlock{channel, 0, row_count_}, channel * part_count_, thread_index);
    });
  }

  // Dot product totals [rows, short size]: one for each thread, or for each part of a channel.
  Buffer<double> allocate_dot_totals(bool is_required) const {
    return Buffer<double>(is_required ? block_sizes_.row_count * short_size_ : 0,
                          part_count_ > 1 ? plan_.channel_count * part_count_ : thread_count_);
  }

  // Sums `part_count_` parts of `totals` from part `first`, and adds `start` unless it is null.
  void reduce_dot_totals(const Buffer<double>& totals, Index first, Index count, const T* start,
                         MatrixView<T> destination) const {
    double* sums = totals.get_part(first);
    for (Index part = 1; part < part_count_; part++)
      add_array(sums, totals.get_part(first + part), count * short_size_);
    for (Index i = 0; i < count; i++, sums += short_size_) {
      T* row = destination.get_pointer(i, 0);
      store_vector(row + (short_size_ - 1) / W * W, V{});
      for (Index j = 0; j < short_size_; j++) row[j] = T(sums[j]) + (start ? start[j] : 0);
    }
  }

  template <class F>
  void for_each_column_range(Index part, F f) const {
    const Index ranges_per_unit = long_side_.map_count * ranges_per_map_ / unit_count_,
                end = unit_count_ * (part + 1) / part_count_ * ranges_per_unit;
    for (Index i = unit_count_ * part / part_count_ * ranges_per_unit; i < end; i++) {
      const Index start = i % ranges_per_map_ * block_sizes_.column_count,
                  stop = std::min(start + block_sizes_.column_count, long_side_.length);
      // A range with a partial vector is copied, so a long one is split before its last vectors.
      const bool is_split = (stop - start) % W && stop - start > 64 * W;
      Index count = is_split ? (stop - start) / W * W - W : stop - start;
      for (Index column = start; column < stop; column += count, count = stop - column)
        f(ColumnRange{i / ranges_per_map_, column, count});
    }
  }

  // Calls f(first short index, row count) for each panel.
  template <class F>
  void for_each_panel(F f) const {
    for (Index short_index = 0; short_index < short_size_;
         short_index += block_sizes_.panel_row_count) {
      f(short_index, std::min(block_sizes_.panel_row_count, short_size_ - short_index));
    }
  }

  // Calls f(panel_rows) for each short map that intersects a panel.
  template <class F>
  void for_each_short_map(Index channel, ColumnRange range, Index short_index, Index count,
                          F f) const {
    Index map = short_index / short_side_.length, first = short_index % short_side_.length;
    for (Index row = 0; row < count; map++, first = 0) {
      const Index end = std::min(short_side_.length, first + count - row);
      f(PanelRows{get_pair_index(channel, range.map, map), map, first, end, row});
      row += end - first;
    }
  }

  Index get_pair_index(Index channel, Index long_map, Index short_map) const {
    const Index m = has_long_output_ ? long_map : short_map,
                n = has_long_output_ ? short_map : long_map;
    return (channel * plan_.maps_out + m) * plan_.maps_in + n;
  }

  // The lags that some panel rows use, in column order, starting with the last row's. Their order
  // in k is reversed if the columns are inputs.
  struct LagWindow {
    Index start, count;  // in a pair's k
  };

  LagWindow get_lag_window(ColumnRange range, PanelRows panel_rows) const {
    const Index skip_count = range.start + short_side_.length - panel_rows.end,
                count = range.count + panel_rows.get_count() - 1;
    return {has_long_output_ ? skip_count : plan_.get_lag_count() - skip_count - count, count};
  }

  // The three factors of a panel's entries. The arrays are readable in whole vectors.
  struct PanelFactors {
    const T *lags, *scales, *short_scales;

    T get_short_scale(Index i) const { return short_scales ? short_scales[i] : 1; }
  };

  Index get_factors_size() const {
    return 2 * long_stride_ + get_padded_stride<T>(block_sizes_.panel_row_count);
  }

  PanelFactors load_factors(ColumnRange range, PanelRows panel_rows, T* __restrict scratch) const {
    const auto [start, count] = get_lag_window(range, panel_rows);
    const T* lags =
        static_cast<T*>(parameters_.k) + panel_rows.pair * plan_.get_lag_count() + start;
    const T *scales = get_scales(long_side_, panel_rows.pair, range.start),
            *short_scales = get_scales(short_side_, panel_rows.pair, panel_rows.first);
    const bool has_whole_vectors = range.count % W == 0;
    if (!has_whole_vectors || !scales) {
      store_vector(scratch + (range.count - 1) / W * W, V{});
      scales ? std::copy_n(scales, range.count, scratch) : std::fill_n(scratch, range.count, T(1));
      scales = scratch;
    }
    if (!has_whole_vectors || !has_long_output_) {
      T* __restrict destination = scratch + long_stride_;
      store_vector(destination + count, V{});
      if (has_long_output_) std::copy_n(lags, count, destination);
      for (Index i = 0; !has_long_output_ && i < count; i++) destination[i] = lags[count - 1 - i];
      lags = destination;
    }
    return {lags, scales, short_scales};
  }

  void build_panel(Index channel, ColumnRange range, Index short_index, Index count,
                   MatrixView<T> panel, T* scratch) const {
    for_each_short_map(channel, range, short_index, count, [&](PanelRows panel_rows) {
      const PanelFactors panel_factors = load_factors(range, panel_rows, scratch);
      const Index column_count = range.get_vector_count() * W;
      for_each_unrolled_chunk<4>(0, panel_rows.get_count(), [&](auto height, Index i) LK_LAMBDA {
        constexpr int kHeight = height();
        const T* lags = panel_factors.lags + panel_rows.get_count() - 1 - i;
        T* destination = panel.get_pointer(panel_rows.row + i, 0);
        V short_scales[kHeight];
        LK_UNROLL for (int r = 0; r < kHeight; r++) short_scales[r] =
            broadcast_scalar(panel_factors.get_short_scale(i + r));
        for (Index j = 0, stride = panel.row_stride; j < column_count; j += W) {
          const V scale = load_vector(panel_factors.scales + j);
          LK_UNROLL for (int r = 0; r < kHeight; r++) {
            store_vector(destination + r * stride + j,
                         load_vector(lags + j - r) * scale * short_scales[r]);
          }
        }
      });
    });
  }

  TensorRows get_range_rows(const LagTensor& tensor, RowBlock block, ColumnRange range) const {
    return this->get_rows(tensor, block, range.count, range.map, range.start);
  }

  const bool has_long_output_;
  const Side long_side_, short_side_;
  const Index short_size_;
  const ThinBlockSizes block_sizes_;
  const Index long_stride_, short_stride_;  // row strides of the scratch matrices
  const Index ranges_per_map_, unit_count_;
  Index slice_count_ = 1, part_count_ = 1;
  const LagParameters parameters_;

 private:
  static Side get_side(const LagPlan& plan, bool is_output) {
    return is_output ? Side{plan.maps_out, plan.horizon, &LagParameters::alpha}
                     : Side{plan.maps_in, plan.lookback, &LagParameters::beta};
  }

  const T* get_scales(const Side& side, Index pair, Index start) const {
    const T* scales = static_cast<T*>(parameters_.*side.scale);
    return scales ? scales + pair * side.length + start : nullptr;
  }
};

}  // namespace lk::LK_ISA
