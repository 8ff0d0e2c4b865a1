// Dot products of each row of a with each row of b: a matrix product for few, long rows.
#pragma once

#include "cpu/gemm.h"

namespace lk::LK_ISA {

// Each row has `vector_count` whole vectors. `totals` are double because they accumulate many
// calls.
template <class T>
struct DotProductArgs {
  MatrixView<const T> a, b;
  MatrixView<double> totals;
  Index vector_count;
};

template <int Height, int Width, class T>
__attribute__((noinline)) void add_dot_product_block(const DotProductArgs<T>& chunk, Index row,
                                                     Index column) {
  constexpr int W = kLanes<T>, kGroupCount = ceil_div(Height * Width, W);
  Vec<T> sum[Height][Width] = {};
  const T *a = chunk.a.get_pointer(row, 0), *b = chunk.b.get_pointer(column, 0);
  accumulate_steps(chunk.vector_count, sum, [&](auto& sum) LK_LAMBDA {
    Vec<T> b_vectors[Width];
    LK_UNROLL for (int j = 0; j < Width; j++) b_vectors[j] =
        load_vector(b + j * chunk.b.row_stride);
    LK_UNROLL for (int i = 0; i < Height; i++) {
      const Vec<T> a_vector = load_vector(a + i * chunk.a.row_stride);
      LK_UNROLL for (int j = 0; j < Width; j++) sum[i][j] += a_vector * b_vectors[j];
    }
    a += W, b += W;
  });
  T dot_products[kGroupCount * W];
  LK_UNROLL for (int group = 0; group < kGroupCount; group++) {
    Vec<T> group_sums[W] = {};
    LK_UNROLL for (int lane = 0; lane < W; lane++) {
      const int i = group * W + lane;
      if (i < Height * Width) group_sums[lane] = sum[i / Width][i % Width];
    }
    store_vector(dot_products + group * W, sum_lanes_of_each(group_sums));
  }
  LK_UNROLL for (int i = 0; i < Height; i++) {
    double* totals = chunk.totals.get_pointer(row + i, column);
    LK_UNROLL for (int j = 0; j < Width; j++) totals[j] += dot_products[i * Width + j];
  }
}

// Covers [start, end) with calls f(Constant<size>, chunk_start), where size <= MaxSize.
template <int MaxSize, class F>
LK_INLINE void for_each_unrolled_chunk(Index start, Index end, F f) {
  for (; start + MaxSize <= end; start += MaxSize) f(Constant<MaxSize>{}, start);
  if constexpr (MaxSize > 1) for_each_unrolled_chunk<MaxSize - 1>(start, end, f);
}

// totals += a b'.
template <class T>
void add_dot_products(const DotProductArgs<T>& args, Index row_count, Index column_count) {
  for (Index first_vector = 0; first_vector < args.vector_count; first_vector += kMaxDepth) {
    const DotProductArgs<T> chunk{args.a.get_submatrix(0, first_vector * kLanes<T>),
                                  args.b.get_submatrix(0, first_vector * kLanes<T>), args.totals,
                                  std::min(kMaxDepth, args.vector_count - first_vector)};
    for_each_unrolled_chunk<4>(0, row_count, [&](auto height, Index row) LK_LAMBDA {
      for_each_unrolled_chunk<3>(0, column_count, [&](auto width, Index column) LK_LAMBDA {
        add_dot_product_block<decltype(height)::value, width()>(chunk, row, column);
      });
    });
  }
}

// gemm.cpp instantiates these once for all ops.
extern template void add_dot_products(const DotProductArgs<float>&, Index, Index);
extern template void add_dot_products(const DotProductArgs<double>&, Index, Index);

}  // namespace lk::LK_ISA
