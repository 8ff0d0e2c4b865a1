// The thin route's forward pass.
#pragma once

#include "lag/cpu/thin/pass.h"

namespace lk::LK_ISA {

template <class T>
class ThinForward : ThinPass<T> {
  using Base = ThinPass<T>;
  using Base::long_stride_, Base::thread_count_, Base::has_long_output_, Base::W;
  using Base::short_size_, Base::long_side_, Base::block_sizes_, Base::plan_, Base::short_side_,
      Base::short_stride_;
  using typename Base::RowBlock, typename Base::ColumnRange, typename Base::TaskContext;

 public:
  ThinForward(const LagPlan& plan, const LagForwardArgs& args, int thread_count)
      : Base(plan, args.parameters, args.x, args.row_count, thread_count, false),
        args_(args),
        scratch_((1 + block_sizes_.panel_row_count + 2 * block_sizes_.row_count) * long_stride_ +
                     2 * block_sizes_.row_count * short_stride_ + this->get_factors_size(),
                 thread_count),
        dot_totals_(this->allocate_dot_totals(!has_long_output_)) {}

  void run() const {
    if (args_.row_count == 0) return;
    this->prefault_output(args_.y);
    this->prefault_output(args_.slope);
    this->for_each_block(
        [&](RowBlock block, TaskContext context) {
          has_long_output_ ? multiply_short_to_long(block, context)
                           : multiply_long_to_short(block, context);
        },
        [&](RowBlock block, Index dot_buffer_index, int thread_index) {
          if (!has_long_output_)
            store_short_outputs(block, dot_buffer_index, get_workspace(thread_index));
        });
  }

 private:
  struct Workspace {
    MatrixView<T> bias, panel, long_rows, long_slopes, short_rows, short_slopes;
    T* factors;
  };

  Workspace get_workspace(int thread_index) const {
    const MatrixView<T> panel{scratch_.get_part(thread_index) + long_stride_, long_stride_};
    const MatrixView<T> long_rows = panel.get_submatrix(block_sizes_.panel_row_count, 0),
                        short_rows{long_rows.get_pointer(2 * block_sizes_.row_count, 0),
                                   short_stride_};
    return {{scratch_.get_part(thread_index), 0},
            panel,
            long_rows,
            long_rows.get_submatrix(block_sizes_.row_count, 0),
            short_rows,
            short_rows.get_submatrix(block_sizes_.row_count, 0),
            short_rows.get_pointer(2 * block_sizes_.row_count, 0)};
  }

  const T* get_bias(Index channel, Index start) const {
    const T* biases = static_cast<T*>(args_.parameters.bias);
    return biases ? biases + channel * plan_.get_output_size() + start : nullptr;
  }

  void multiply_short_to_long(RowBlock block, TaskContext context) const {
    const Workspace workspace = get_workspace(context.thread_index);
    const MatrixView<T> x = this->load_block(args_.x, block, short_side_.map_count,
                                             short_side_.length, workspace.short_rows);
    this->for_each_column_range(context.part, [&](ColumnRange range) {
      const T* biases = get_bias(block.channel, range.map * long_side_.length + range.start);
      if (!biases || range.count % W) {
        fill_zeros(workspace.bias.data, long_stride_);
        if (biases) std::copy_n(biases, range.count, workspace.bias.data);
        biases = workspace.bias.data;
      }
      const TensorRows output_rows = this->get_range_rows(args_.y, block, range);
      const MatrixView<T> y = get_output_matrix(output_rows, workspace.long_rows);
      bool is_stored = false;
      this->for_each_panel([&](Index short_index, Index count) {
        this->build_panel(block.channel, range, short_index, count, workspace.panel,
                          workspace.factors);
        const MatrixView<const T> start = short_index ? y : MatrixView<const T>{biases, 0};
        const GemmArgs<T> product{
            x.get_submatrix(0, short_index), workspace.panel, start, y, block.count, count};
        is_stored = count == short_size_ && plan_.activation == Activation::none &&
                    this->try_multiply_to_rows(product, output_rows);
        if (!is_stored) multiply_matrices<T>(product, range.count);
      });
      if (is_stored) return;
      this->activate_and_store(y, output_rows, workspace.long_slopes,
                               this->get_range_rows(args_.slope, block, range));
    });
  }

  void multiply_long_to_short(RowBlock block, TaskContext context) const {
    const Workspace workspace = get_workspace(context.thread_index);
    const MatrixView<double> totals{dot_totals_.get_part(context.dot_buffer_index), short_size_};
    fill_zeros(totals.data, block.count * short_size_);
    this->for_each_column_range(context.part, [&](ColumnRange range) {
      const MatrixView<T> x =
          get_input_matrix(this->get_range_rows(args_.x, block, range), workspace.long_rows);
      this->for_each_panel([&](Index short_index, Index count) {
        this->build_panel(block.channel, range, short_index, count, workspace.panel,
                          workspace.factors);
        add_dot_products<T>(
            {x, workspace.panel, totals.get_submatrix(0, short_index), range.get_vector_count()},
            block.count, count);
      });
    });
  }

  void store_short_outputs(RowBlock block, Index dot_buffer_index,
                           const Workspace& workspace) const {
    this->reduce_dot_totals(dot_totals_, dot_buffer_index, block.count, get_bias(block.channel, 0),
                            workspace.short_rows);
    this->activate_and_store(workspace.short_rows, this->get_rows(args_.y, block, short_size_),
                             workspace.short_slopes,
                             this->get_rows(args_.slope, block, short_size_));
  }

  const LagForwardArgs& args_;
  const Buffer<T> scratch_;
  const Buffer<double> dot_totals_;
};

}  // namespace lk::LK_ISA
