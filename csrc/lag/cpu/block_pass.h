// The base class of the dense and thin routes, which multiply blocks of rows by an explicit matrix.
#pragma once

#include "cpu/activation.h"
#include "cpu/gemm.h"
#include "lag/cpu/pass.h"

namespace lk::LK_ISA {

template <class T>
class BlockPass : protected LagPass<T> {
 protected:
  using Base = LagPass<T>;
  using Base::Base, Base::plan_, Base::get_rows, Base::W;
  using typename Base::RowBlock;

  // Returns the block as a matrix [count, map_count * length]. It is a copy in `scratch` if
  // `must_copy` or if the layout requires one.
  MatrixView<T> load_block(const LagTensor& tensor, RowBlock block, Index map_count, Index length,
                           MatrixView<T> scratch, bool must_copy = false) const {
    const Index map_stride = tensor.strides[2];
    TensorRows block_rows = get_rows(tensor, block, map_count * length);
    if (length == 1) block_rows.column_stride = map_count == 1 ? 1 : map_stride;
    if (length == 1 || map_count == 1 || map_stride == length * block_rows.column_stride) {
      return must_copy ? copy_rows(block_rows, scratch) : view_or_copy(block_rows, scratch);
    }
    // Copy each row as a matrix [map_count, length]. A map's zero padding overwrites the start of
    // the next map, so maps are copied in order.
    for (Index i = 0; i < block.count; i++) {
      auto copy_columns = [&](Index start, Index count) LK_LAMBDA {
        const Index offset =
            block_rows.offset + i * block_rows.row_stride + start * block_rows.column_stride;
        copy_rows({block_rows.data, block_rows.dtype, offset, map_count, count, map_stride,
                   block_rows.column_stride},
                  MatrixView<T>{scratch.get_pointer(i, start), length});
      };
      copy_columns(0, length <= W ? length : length / W * W);
      if (length > W && length % W) copy_columns(length - W, W);
    }
    return scratch;
  }

  // Stores a product directly to `output_rows` instead of `product.c`, if copying it would cost
  // much of its time, and returns whether it did. The last vector overlaps the previous one.
  static bool try_multiply_to_rows(GemmArgs<T> product, const TensorRows& output_rows) {
    const Index length = output_rows.length, last_start = length - W;
    if (output_rows.dtype != kDtype<T> || length < W || product.depth > 32) return false;
    product.c = view_or_copy(output_rows, product.c);
    multiply_matrices<T>(product, length / W * W);
    if (length % W == 0) return true;
    product.b = product.b.get_submatrix(0, last_start);
    product.addend = product.addend.get_submatrix(0, last_start);
    product.c = product.c.get_submatrix(0, last_start);
    multiply_matrices<T>(product, W);
    return true;
  }

  // Applies the activation to y and stores it to `output_rows`, and its slopes to `slopes` unless
  // those are null.
  void activate_and_store(MatrixView<T> y, const TensorRows& output_rows,
                          MatrixView<T> slope_scratch, const TensorRows& slopes) const {
    dispatch_activation(plan_.activation, [&](auto activation) {
      const bool saves_slope = slopes.data;
      const MatrixView<T> slope_matrix = saves_slope ? get_output_matrix(slopes, slope_scratch) : y;
      const TensorRows block_rows = slope_matrix.row_stride == y.row_stride
                                        ? merge_contiguous_rows(output_rows, y)
                                        : output_rows;
      for (Index i = 0; i < block_rows.count; i++) {
        T *values = y.get_pointer(i, 0), *row_slopes = slope_matrix.get_pointer(i, 0);
        for (Index j = 0, end = block_rows.length; j < end; j += W) {
          const auto result = activation(load_vector(values + j));
          store_vector(values + j, result.value);
          if (saves_slope) store_vector(row_slopes + j, result.slope);
        }
      }
      if (saves_slope) store_rows(slope_matrix, slopes);
    });
    store_rows(y, output_rows);
  }
};

}  // namespace lk::LK_ISA
