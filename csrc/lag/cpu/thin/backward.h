// The thin route's backward pass. Each weight panel contributes to dx, and is then overwritten by
// its own gradient, which is reduced to the gradients of k, alpha and beta.
//
// With few rows those gradients dominate the memory traffic, so the first slice of the rows
// accumulates directly in the output tensors.
#pragma once

#include "lag/cpu/thin/pass.h"

namespace lk::LK_ISA {

template <class T>
class ThinBackward : ThinPass<T> {
  using Base = ThinPass<T>;
  using Base::short_size_, Base::long_side_, Base::block_sizes_, Base::plan_, Base::short_side_,
      Base::short_stride_;
  using Base::slice_count_, Base::long_stride_, Base::thread_count_, Base::has_long_output_,
      Base::W;
  using typename Base::RowBlock, typename Base::ColumnRange, typename Base::PanelFactors,
      typename Base::PanelRows;
  using typename Base::TaskContext, typename Base::V;

 public:
  ThinBackward(const LagPlan& plan, const LagBackwardArgs& args, int thread_count)
      : Base(plan, args.parameters, args.x, args.row_count, thread_count, true),
        args_(args),
        needs_matrix_gradient_(args.gradients.k || args.gradients.alpha || args.gradients.beta),
        max_stride_(std::max(long_stride_, short_stride_)),
        scratch_(2 * max_stride_ +
                     (block_sizes_.panel_row_count + 2 * block_sizes_.row_count) * long_stride_ +
                     block_sizes_.row_count * (short_stride_ + W) + 2 * this->get_factors_size(),
                 thread_count),
        short_scale_sums_(short_size_, thread_count),
        dot_totals_(this->allocate_dot_totals(has_long_output_ && args.dx.data)) {
    slice_count_ =
        std::max(slice_count_, ceil_div(args.row_count, kBlocksPerSlice * block_sizes_.row_count));
  }

  void run() const {
    auto create_sums = [&](void* result, Index size) {
      return Sums(result, plan_.channel_count * size, slice_count_, thread_count_);
    };
    const Gradients gradient_sums{
        create_sums(args_.gradients.k, plan_.get_pairs_per_channel() * plan_.get_lag_count()),
        create_sums(args_.gradients.*long_side_.scale,
                    plan_.get_pairs_per_channel() * long_side_.length),
        create_sums(args_.gradients.*short_side_.scale,
                    plan_.get_pairs_per_channel() * short_side_.length),
        create_sums(args_.gradients.bias, plan_.get_output_size())};
    this->prefault_output(args_.dx);
    this->for_each_block(
        [&](RowBlock block, TaskContext context) { run_block(block, context, gradient_sums); },
        [&](RowBlock block, Index dot_buffer_index, int thread_index) {
          if (!has_long_output_ || !args_.dx.data) return;
          const MatrixView<T> dx = get_workspace(thread_index).short_rows;
          this->reduce_dot_totals(dot_totals_, dot_buffer_index, block.count, nullptr, dx);
          store_rows(dx, this->get_rows(args_.dx, block, short_size_));
        });
    for (const Sums* sums : {&gradient_sums.k, &gradient_sums.long_scale,
                             &gradient_sums.short_scale, &gradient_sums.bias})
      sums->reduce_all();
  }

 private:
  static constexpr Index kBlocksPerSlice = 128;  // bounds the rounding error of a slice's sums

  using Sums = PartialSums<T>;
  struct Gradients {
    Sums k, long_scale, short_scale, bias;
  };

  struct Workspace {
    MatrixView<T> zeros, ones, sums, panel, long_rows, dx, short_rows;
    T *factors, *panel_gradients;
  };

  Workspace get_workspace(int thread_index) const {
    T* zeros = scratch_.get_part(thread_index);
    const MatrixView<T> panel{zeros + 2 * max_stride_, long_stride_},
        long_rows = panel.get_submatrix(block_sizes_.panel_row_count, 0);
    const MatrixView<T> short_rows{long_rows.get_pointer(2 * block_sizes_.row_count, 0),
                                   short_stride_};
    T *ones = short_rows.get_pointer(block_sizes_.row_count, 0),
      *factors = ones + block_sizes_.row_count * W;
    return {{zeros, 0}, {ones, 0}, {zeros + max_stride_, 0},
            panel,      long_rows, long_rows.get_submatrix(block_sizes_.row_count, 0),
            short_rows, factors,   factors + this->get_factors_size()};
  }

  void run_block(RowBlock block, TaskContext context, const Gradients& gradient_sums) const {
    const Workspace workspace = get_workspace(context.thread_index);
    const Index channel = block.channel;
    if (context.is_first_block) {
      fill_zeros(workspace.zeros.data, max_stride_);
      std::fill_n(workspace.ones.data, block_sizes_.row_count, T(1));
    }
    auto add_bias_gradient = [&](MatrixView<T> g, Index start, Index count) {
      T* totals =
          gradient_sums.bias.get_slice(context.slice, channel * plan_.get_output_size() + start);
      if (!totals) return;
      if (context.is_first_block) fill_zeros(totals, count);
      if (block.count == 0) return;
      multiply_matrices<T>({workspace.ones, g, workspace.zeros, workspace.sums, 1, block.count},
                           count);
      add_array(totals, workspace.sums.data, count);
    };

    const MatrixView<T> short_operand =
        this->load_block(has_long_output_ ? args_.x : args_.grad, block, short_side_.map_count,
                         short_side_.length, workspace.short_rows, !has_long_output_);
    if (!has_long_output_ && args_.slope.data)
      apply_slopes(short_operand, this->get_rows(args_.slope, block, short_size_));
    if (!has_long_output_ && context.part == 0) add_bias_gradient(short_operand, 0, short_size_);
    const MatrixView<double> dx_totals{dot_totals_.get_part(context.dot_buffer_index), short_size_};
    if (has_long_output_ && args_.dx.data) fill_zeros(dx_totals.data, block.count * short_size_);
    double* short_scale_sums = short_scale_sums_.get_part(context.thread_index);

    this->for_each_column_range(context.part, [&](ColumnRange range) {
      if (range.start == 0) begin_long_map(channel, range.map, context, gradient_sums);
      const TensorRows source =
          this->get_range_rows(has_long_output_ ? args_.grad : args_.x, block, range);
      MatrixView<T> long_operand = workspace.long_rows;
      if (has_long_output_ && args_.slope.data) {
        apply_slopes(copy_rows(source, long_operand),
                     this->get_range_rows(args_.slope, block, range));
      } else if (has_long_output_ || needs_matrix_gradient_) {
        long_operand = get_input_matrix(source, long_operand);
      }
      if (has_long_output_)
        add_bias_gradient(long_operand, range.map * long_side_.length + range.start, range.count);
      if (block.count == 0) return;

      const TensorRows output_rows = this->get_range_rows(args_.dx, block, range);
      const MatrixView<T> dx = !has_long_output_ && args_.dx.data
                                   ? get_output_matrix(output_rows, workspace.dx)
                                   : workspace.dx;
      bool is_dx_stored = false;
      this->for_each_panel([&](Index short_index, Index count) {
        const MatrixView<T> short_columns = short_operand.get_submatrix(0, short_index);
        if (args_.dx.data) {
          this->build_panel(channel, range, short_index, count, workspace.panel, workspace.factors);
          if (has_long_output_) {
            add_dot_products<T>({long_operand, workspace.panel,
                                 dx_totals.get_submatrix(0, short_index), range.get_vector_count()},
                                block.count, count);
          } else {
            const GemmArgs<T> product{
                short_columns, workspace.panel, short_index ? dx : workspace.zeros, dx, block.count,
                count};
            is_dx_stored = count == short_size_ && this->try_multiply_to_rows(product, output_rows);
            if (!is_dx_stored) multiply_matrices<T>(product, range.count);
          }
        }
        if (!needs_matrix_gradient_) return;
        multiply_matrices<T>({short_columns.get_transpose(), long_operand, workspace.zeros,
                              workspace.panel, count, block.count},
                             range.count);
        this->for_each_short_map(channel, range, short_index, count, [&](PanelRows panel_rows) {
          add_parameter_gradients(range, panel_rows, workspace,
                                  short_scale_sums + short_index + panel_rows.row, context.slice,
                                  gradient_sums);
        });
      });
      if (!has_long_output_ && args_.dx.data && !is_dx_stored) store_rows(dx, output_rows);
      if (range.start + range.count == long_side_.length)
        end_long_map(channel, range.map, context, gradient_sums);
    });
  }

  void begin_long_map(Index channel, Index long_map, TaskContext context,
                      const Gradients& gradient_sums) const {
    fill_zeros(short_scale_sums_.get_part(context.thread_index), short_size_);
    for (Index map = 0; context.is_first_block && map < short_side_.map_count; map++) {
      auto zero_sums = [&, pair = this->get_pair_index(channel, long_map, map)](const Sums& sums,
                                                                                Index size) {
        if (T* totals = sums.get_slice(context.slice, pair * size)) fill_zeros(totals, size);
      };
      zero_sums(gradient_sums.k, plan_.get_lag_count());
      zero_sums(gradient_sums.long_scale, long_side_.length);
      zero_sums(gradient_sums.short_scale, short_side_.length);
    }
  }

  void end_long_map(Index channel, Index long_map, TaskContext context,
                    const Gradients& gradient_sums) const {
    for (Index map = 0; map < short_side_.map_count; map++) {
      T* totals = gradient_sums.short_scale.get_slice(
          context.slice, this->get_pair_index(channel, long_map, map) * short_side_.length);
      if (totals)
        add_array(totals,
                  short_scale_sums_.get_part(context.thread_index) + map * short_side_.length,
                  short_side_.length);
    }
  }

  // Reduces the gradient of `panel_rows` to the gradients of k, alpha and beta.
  void add_parameter_gradients(ColumnRange range, PanelRows panel_rows, const Workspace& workspace,
                               double* short_scale_sums, Index slice,
                               const Gradients& gradient_sums) const {
    const PanelFactors panel_factors = this->load_factors(range, panel_rows, workspace.factors);
    const auto [start, count] = this->get_lag_window(range, panel_rows);
    const Index column_count = range.get_vector_count() * W;
    T *const dscales = workspace.panel_gradients, *const dlags = dscales + long_stride_;
    fill_zeros(workspace.panel_gradients, long_stride_ + count + W);
    for (Index i = 0; i < panel_rows.get_count(); i++) {
      const Index shift = panel_rows.get_count() - 1 - i;
      const T *entries = workspace.panel.get_pointer(panel_rows.row + i, 0),
              *lags = panel_factors.lags + shift;
      const V short_scale = broadcast_scalar(panel_factors.get_short_scale(i));
      V sum[1][1] = {};
      Index j = 0;
      accumulate_steps(column_count / W, sum, [&](auto& sum) LK_LAMBDA {
        const V entry = load_vector(entries + j), lag = load_vector(lags + j),
                scale = load_vector(panel_factors.scales + j);
        const V scaled = entry * scale;
        sum[0][0] += scaled * lag;
        store_vector(dscales + j, load_vector(dscales + j) + entry * short_scale * lag);
        store_vector(dlags + shift + j, load_vector(dlags + shift + j) + scaled * short_scale);
        j += W;
      });
      short_scale_sums[i] += sum_lanes(sum[0][0]);
    }
    if (T* destination = gradient_sums.long_scale.get_slice(
            slice, panel_rows.pair * long_side_.length + range.start))
      add_array(destination, dscales, range.count);
    if (T* __restrict destination =
            gradient_sums.k.get_slice(slice, panel_rows.pair * plan_.get_lag_count() + start)) {
      if (has_long_output_) return add_array(destination, dlags, count);
      for (Index i = 0, end = count; i < end; i++) destination[i] += dlags[end - 1 - i];
    }
  }

  const LagBackwardArgs& args_;
  const bool needs_matrix_gradient_;
  const Index max_stride_;
  const Buffer<T> scratch_;
  const Buffer<double> short_scale_sums_, dot_totals_;
};

}  // namespace lk::LK_ISA
