// Non-owning views: the rows of a tensor in any dtype and layout, and a matrix of the compute type.
#pragma once

#include "cpu/elements.h"
#include "cpu/prefetch_queue.h"

namespace lk::LK_ISA {

// `count` rows of `length` elements. The offset and the strides are in elements.
struct TensorRows {
  void* data;
  Dtype dtype;
  Index offset, count, length, row_stride, column_stride = 1;
};

template <class T>
struct MatrixView {
  T* data;
  Index row_stride, column_stride = 1;

  T* get_pointer(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
  MatrixView get_submatrix(Index row, Index column) const {
    return {get_pointer(row, column), row_stride, column_stride};
  }
  MatrixView get_transpose() const { return {data, column_stride, row_stride}; }
  operator MatrixView<const T>() const { return {data, row_stride, column_stride}; }
};

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, double> ? Dtype::float64 : Dtype::float32;

// Enqueues `rows` for prefetching if each is contiguous and together they fit in the cache.
inline void enqueue_prefetch(const TensorRows& rows, PrefetchQueue& prefetcher) {
  constexpr Index kMaxBytes = 128 << 10;
  const Index element_bytes = get_element_bytes(rows.dtype),
              row_bytes = rows.length * element_bytes;
  if (!rows.data || rows.count <= 0 || rows.column_stride != 1 ||
      rows.count * row_bytes > kMaxBytes)
    return;
  prefetcher.add_region(static_cast<char*>(rows.data) + rows.offset * element_bytes, rows.count,
                        row_bytes, rows.row_stride * element_bytes);
}

// A row stride that allows a vector access at the last column. It is an odd number of vectors,
// which maps consecutive rows to different cache sets.
template <class T>
constexpr Index get_padded_stride(Index column_count) {
  return (ceil_div(column_count + kLanes<T> - 1, kLanes<T>) | 1) * kLanes<T>;
}

}  // namespace lk::LK_ISA
