// The fused linear layer on whole tensors: their division into blocks and tasks.
#pragma once

#include "cpu/dot_products.h"
#include "linear/dense.h"

namespace lk::LK_ISA {

template <class T>
class LinearLayer {
  static constexpr int W = kLanes<T>;

 public:
  explicit LinearLayer(const LinearArgs& args)
      : args_(args),
        I(args.input_size),
        O(args.output_size),
        // Reading the weight costs as much as a few rows.
        thread_count_(
            choose_thread_count((args.row_count + 4.0) * I * O / (2 * W), args.thread_count)),
        // Equal blocks of at most 96 rows, with the same number of blocks for each thread.
        block_rows_(6 *
                    ceil_div(std::max<Index>(args.row_count, 1),
                             6 * thread_count_ *
                                 ceil_div(std::max<Index>(args.row_count, 1), 96 * thread_count_))),
        block_count_(ceil_div(args.row_count, block_rows_)) {}

  void run(const LinearForwardArgs& args) const {
    const Index stride = get_padded_stride<T>(O);
    // Packing the weight costs more than it saves for a few long rows.
    const bool uses_dot_products = args.row_count <= 32 && I >= 32 * W && I % W == 0;
    const Buffer<double> products(uses_dot_products ? args.row_count * O : 0);
    if (uses_dot_products) compute_dot_products(static_cast<T*>(args.bias), products.get_part());
    const DenseForward<T> layer({I,
                                 O,
                                 args.activation,
                                 args.dropout,
                                 uses_dot_products ? nullptr : args.weight,
                                 args.bias,
                                 {},
                                 {}},
                                thread_count_);
    const Buffer<T> scratch(3 * block_rows_ * stride, thread_count_);
    prefault_output(args.y, O);
    prefault_output(args.slope, O);

    parallel_for_ranges(
        block_count_, uses_dot_products ? 1 : thread_count_, [&](Index block, int thread_index) {
          const IndexRange rows = get_block_rows(block);
          const MatrixView<T> matrices{scratch.get_part(thread_index), stride};
          const TensorRows y_rows = get_block(args.y, block, O),
                           slope_rows = get_block(args.slope, block, O),
                           residual_rows = get_block(args.residual, block, O);
          MatrixView<T> y = get_output_matrix(y_rows, matrices), slope{}, residual{};
          if (args.slope)
            slope = get_output_matrix(slope_rows, matrices.get_submatrix(block_rows_, 0));
          if (args.residual)
            residual = get_input_matrix(residual_rows, matrices.get_submatrix(2 * block_rows_, 0));
          if (uses_dot_products) {
            for (Index i = 0; i < rows.count; i++) {
              fill_zeros(y.get_pointer(i, 0), ceil_div(O, W) * W);
              std::copy_n(products.get_part() + (rows.first + i) * O, O, y.get_pointer(i, 0));
            }
            layer.finish_block(rows, y, residual, slope);
          } else {
            layer.compute_block(rows, view_or_copy<T>(get_block(args.x, block, I), {}), y,
                                create_prefetcher({y_rows, slope_rows, residual_rows,
                                                   get_block(args.x, block + 1, I)}),
                                residual, slope);
          }
          if (args.slope) store_rows(slope, slope_rows);
          store_rows(y, y_rows);
        });
  }

  void run(const LinearBackwardArgs& args) const {
    // A wide input is divided by columns too, so that a task's part of dweight stays in the cache.
    const Index group_columns = I > 512 ? 64 : I, group_count = ceil_div(I, group_columns);
    // Extra slices balance the threads, but each has its own copy of dweight to clear and add.
    const Index max_slices =
        args.dweight ? std::min(block_count_, 4 * args.row_count / O) : block_count_;
    const Index slice_count = std::clamp<Index>(
        max_slices, 1,
        choose_slice_count(args.row_count, get_tasks_per_channel(group_count, thread_count_), 768,
                           group_count, thread_count_));
    const DenseBackward<T> layer(
        {I, O, args.activation, args.dropout, args.weight, {}, args.dweight, args.dbias},
        args.dx != nullptr, slice_count, thread_count_);
    const Index input_stride = ceil_div(group_columns, W) * W + kCacheLineBytes / sizeof(T),
                output_stride = get_padded_stride<T>(O);
    const Buffer<T> scratch(block_rows_ * (input_stride + 2 * output_stride), thread_count_);
    prefault_output(args.dx, I);

    parallel_for_ranges(
        slice_count * group_count, thread_count_, [&](Index task, int thread_index) {
          const Index slice = task / group_count, first_column = task % group_count * group_columns;
          const IndexRange columns{first_column, std::min(group_columns, I - first_column)};
          const MatrixView<T> input_scratch{scratch.get_part(thread_index), input_stride},
              g{input_scratch.get_pointer(block_rows_, 0), output_stride};
          auto get_columns = [&](void* data, Index block) {
            TensorRows rows = get_block(data, block, I);
            rows.offset += columns.first, rows.length = columns.count;
            return rows;
          };
          layer.clear_sums(slice, columns);
          for (Index block = block_count_ * slice / slice_count;
               block < block_count_ * (slice + 1) / slice_count; block++) {
            const IndexRange rows = get_block_rows(block);
            const TensorRows x_rows = get_columns(args.x, block),
                             dx_rows = get_columns(args.dx, block);
            layer.backpropagate_epilogue(rows, get_input_matrix(get_block(args.grad, block, O), g),
                                         args.slope
                                             ? get_input_matrix(get_block(args.slope, block, O),
                                                                g.get_submatrix(block_rows_, 0))
                                             : MatrixView<T>{},
                                         g);
            layer.add_parameter_gradients(
                slice, rows.count, columns, g,
                args.dweight ? copy_rows(x_rows, input_scratch) : input_scratch,
                create_prefetcher({dx_rows, get_block(args.grad, block + 1, O)}));
            if (!args.dx) continue;
            const MatrixView<T> dx = get_output_matrix(dx_rows, input_scratch);
            layer.compute_input_gradient(rows.count, columns, g, dx,
                                         create_prefetcher({get_columns(args.x, block + 1),
                                                            get_block(args.slope, block + 1, O)}));
            store_rows(dx, dx_rows);
          }
        });
    layer.store_parameter_gradients();
  }

 private:
  // products = x weight' + bias.
  void compute_dot_products(const T* bias, double* products) const {
    constexpr Index kTaskOutputs = 12;
    for (Index i = 0; i < args_.row_count * O; i++) products[i] = bias ? bias[i % O] : 0;
    parallel_for_ranges(ceil_div(O, kTaskOutputs), thread_count_, [&](Index task, int) {
      const Index first = task * kTaskOutputs;
      add_dot_products<T>({{static_cast<T*>(args_.x), I},
                           {static_cast<T*>(args_.weight) + first * I, I},
                           {products + first, O},
                           I / W},
                          args_.row_count, std::min(kTaskOutputs, O - first));
    });
  }

  // The count is not positive past the last block.
  IndexRange get_block_rows(Index block) const {
    return {block * block_rows_, std::min(block_rows_, args_.row_count - block * block_rows_)};
  }

  TensorRows get_block(void* data, Index block, Index width) const {
    return get_tensor_rows<T>(data, get_block_rows(block), width);
  }

  void prefault_output(void* data, Index width) const {
    prefault_pages(data, args_.row_count * width * sizeof(T), thread_count_);
  }

  const LinearArgs& args_;
  const Index I, O;
  const int thread_count_;
  const Index block_rows_, block_count_;
};

}  // namespace lk::LK_ISA
