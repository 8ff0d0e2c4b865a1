// Copies between the rows of a tensor and a matrix in scratch memory.
//
// Each matrix row is followed by one vector of padding. Rows shorter than a vector may instead be
// contiguous, with that padding after the last row.
#pragma once

#include "cpu/tile.h"

namespace lk::LK_ISA {

// Returns `rows` as a single row if they are contiguous in both the tensor and `matrix`.
template <class T>
LK_INLINE TensorRows merge_contiguous_rows(TensorRows rows, MatrixView<T> matrix) {
  if (rows.column_stride == 1 && rows.row_stride == rows.length &&
      matrix.row_stride == rows.length) {
    rows.row_stride = rows.length *= std::exchange(rows.count, 1);
  }
  return rows;
}

// Converts `rows` to T and returns `destination`. Pads the last vector of each row with zeros.
template <class T>
MatrixView<T> copy_rows(TensorRows rows, const MatrixView<T> destination) {
  constexpr int W = kLanes<T>;
  if (rows.row_stride == 1 && rows.column_stride != 1 && rows.count >= W) {
    for (Index p = 0; p < rows.length; p += W) {
      const Index offset = rows.offset + p * rows.column_stride,
                  count = std::min<Index>(W, rows.length - p);
      // The hardware prefetcher does not detect these short, widely spaced ranges.
      PrefetchQueue prefetcher;
      const Index next_count = std::min<Index>(W, rows.length - p - W);
      enqueue_prefetch({rows.data, rows.dtype, offset + W * rows.column_stride, next_count,
                        rows.count, rows.column_stride},
                       prefetcher);
      prefetcher.prefetch_bytes(W * rows.count * get_element_bytes(rows.dtype));
      load_columns<T>({rows.data, rows.dtype, offset, count, rows.count, rows.column_stride},
                      [destination, p](Index i, Vec<T> v)
                          LK_LAMBDA { store_vector(destination.get_pointer(i, 0) + p, v); });
    }
    return destination;
  }
  rows = merge_contiguous_rows(rows, destination);
  dispatch_dtype<T>(rows.dtype, rows.data, [destination, rows](auto* data) LK_LAMBDA {
    for (Index i = 0; i < rows.count; i++) {
      const auto* source = data + rows.offset + i * rows.row_stride;
      T* row = destination.get_pointer(i, 0);
      Index p = 0;
      for (; rows.column_stride == 1 && p + W <= rows.length; p += W)
        store_vector(row + p, load_vector(source + p));
      if (p > 0 && p < rows.length) {
        store_vector(row + p, Vec<T>{});
        store_vector(row + rows.length - W, load_vector(source + rows.length - W));
        continue;
      }
      for (; p < rows.length; p += W) {
        store_vector(row + p, gather_lanes(source + p * rows.column_stride, rows.column_stride,
                                           rows.length - p));
      }
    }
  });
  return destination;
}

// gemm.cpp instantiates these once for all ops.
extern template MatrixView<float> copy_rows(TensorRows, MatrixView<float>);
extern template MatrixView<double> copy_rows(TensorRows, MatrixView<double>);

// Replaces each vector v of `destination` by f(v, the same vector of `tensor_rows`). Requires a
// column stride of 1.
template <class T, class F>
LK_INLINE void combine_rows(const MatrixView<T> destination, const TensorRows& tensor_rows, F f) {
  constexpr int W = kLanes<T>;
  dispatch_dtype<T>(
      tensor_rows.dtype, tensor_rows.data,
      [=, rows = merge_contiguous_rows(tensor_rows, destination)](auto* data) LK_LAMBDA {
        for (Index i = 0; i < rows.count; i++) {
          const auto* source = data + rows.offset + i * rows.row_stride;
          T* row = destination.get_pointer(i, 0);
          Index p = 0;
          for (; p + W <= rows.length; p += W)
            store_vector(row + p, f(load_vector(row + p), load_vector(source + p)));
          if (p < rows.length)
            store_vector(row + p,
                         f(load_vector(row + p), gather_lanes(source + p, 1, rows.length - p)));
        }
      });
}

// Backpropagates the gradients in `destination` through an activation, in place.
template <class T>
void apply_slopes(MatrixView<T> destination, const TensorRows& slopes) {
  combine_rows(destination, slopes,
               [](Vec<T> g, Vec<T> slope) LK_LAMBDA { return apply_slope(g, slope); });
}

// Returns a view of `rows` if their dtype is T, and otherwise a copy in `scratch`.
template <class T>
MatrixView<T> view_or_copy(const TensorRows& rows, MatrixView<T> scratch) {
  if (rows.dtype != kDtype<T>) return copy_rows(rows, scratch);
  return {static_cast<T*>(rows.data) + rows.offset, rows.row_stride, rows.column_stride};
}

// Returns a view of `rows` if they consist of whole, contiguous vectors of T, and otherwise
// `scratch`, which the caller must pass to `store_rows`.
template <class T>
MatrixView<T> get_output_matrix(const TensorRows& rows, MatrixView<T> scratch) {
  const bool is_usable =
      rows.dtype == kDtype<T> && rows.column_stride == 1 && rows.length % kLanes<T> == 0;
  return is_usable ? view_or_copy(rows, scratch) : scratch;
}

// As `get_output_matrix`, and copies `rows` if the result is `scratch`.
template <class T>
MatrixView<T> get_input_matrix(const TensorRows& rows, MatrixView<T> scratch) {
  const MatrixView<T> matrix = get_output_matrix(rows, scratch);
  return matrix.data == scratch.data ? copy_rows(rows, scratch) : matrix;
}

// Copies `source` to `tensor_rows`, unless it is a view of them. Requires a column stride of 1.
template <class T>
void store_rows(const MatrixView<T> source, const TensorRows& tensor_rows) {
  constexpr int W = kLanes<T>;
  dispatch_dtype<T>(
      tensor_rows.dtype, tensor_rows.data,
      [source, rows = merge_contiguous_rows(tensor_rows, source)](auto* data) LK_LAMBDA {
        auto* destination = data + rows.offset;
        if (static_cast<void*>(destination) == source.data) return;
        for (Index i = 0; i < rows.count; i++, destination += rows.row_stride) {
          const T* row = source.get_pointer(i, 0);
          Index p = 0;
          for (; p + W <= rows.length; p += W) store_vector(destination + p, load_vector(row + p));
          if (p == rows.length) continue;
          if (p > 0) {
            store_vector(destination + rows.length - W, load_vector(row + rows.length - W));
          } else if (rows.row_stride == rows.length && (rows.count - i) * rows.length >= W) {
            store_vector(destination,
                         load_vector(row));  // overruns into rows that are stored later
          } else {
            scatter_lanes(destination, 1, rows.length, load_vector(row));
          }
        }
      });
}

}  // namespace lk::LK_ISA
