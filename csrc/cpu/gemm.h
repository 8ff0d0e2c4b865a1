// Matrix products (GEMM) for a block of rows that is already in the cache.
#pragma once

#include <algorithm>

#include "cpu/prefetch_queue.h"
#include "cpu/row_copy.h"

// Also for a member of an extern template, which its callers would otherwise compile again.
#define LK_NOINLINE __attribute__((noinline))

namespace lk::LK_ISA {

// The operands of c = addend + a b. The rows of b, addend and c are padded to whole vectors and
// have a column stride of 1.
template <class T>
struct GemmArgs {
  MatrixView<const T> a, b, addend;
  MatrixView<T> c;
  Index row_count, depth;
  PrefetchQueue* prefetcher = nullptr;  // optional; for a memory-bound product
};

// Calls add_term(sum) `count` times. A small `sum` is bound by multiply-add latency, so it is split
// into independent accumulators.
template <class V, int Height, int Width, class AddTerm>
LK_INLINE void accumulate_steps(Index count, V (&sum)[Height][Width], AddTerm add_term) {
  constexpr int kAccumulators = Height * Width <= 2 ? 4 : Height * Width <= 4 ? 2 : 1;
  if (kAccumulators > 1 && count >= 4 * kAccumulators) {
    V partial_sums[kAccumulators][Height][Width] = {};
    for (; count >= kAccumulators; count -= kAccumulators) {
      LK_UNROLL for (int accumulator = 0; accumulator < kAccumulators; accumulator++)
          add_term(partial_sums[accumulator]);
    }
    LK_UNROLL for (int accumulator = 0; accumulator < kAccumulators; accumulator++) {
      LK_UNROLL for (int i = 0; i < Height; i++) {
        LK_UNROLL for (int j = 0; j < Width; j++) sum[i][j] += partial_sums[accumulator][i][j];
      }
    }
  }
  for (; count > 0; count--) add_term(sum);
}

// Computes `Height` rows by `Width` vectors of c in registers. It is not inlined, because the
// enclosing loops' prologue would take longer than a short product. Each step of the sum
// prefetches `PrefetchBytes` more bytes from `prefetch_address`.
template <int Height, int Width, int PrefetchBytes = 0, class T>
LK_NOINLINE void multiply_block(const GemmArgs<T>& args, Index row, Index column,
                                const char* prefetch_address = nullptr) {
  constexpr int W = kLanes<T>;
  Vec<T> sum[Height][Width] = {};
  const T *a = args.a.get_pointer(row, 0), *b = args.b.get_pointer(0, column);
  accumulate_steps(args.depth, sum, [&](auto& sum) LK_LAMBDA {
    Vec<T> b_vectors[Width];
    LK_UNROLL for (int j = 0; j < Width; j++) b_vectors[j] = load_vector(b + j * W);
    LK_UNROLL for (int i = 0; i < Height; i++) {
      LK_UNROLL for (int j = 0; j < Width; j++) sum[i][j] +=
          b_vectors[j] * a[i * args.a.row_stride];
    }
    a += args.a.column_stride, b += args.b.row_stride;
    if constexpr (PrefetchBytes > 0) __builtin_prefetch(prefetch_address += PrefetchBytes);
  });
  const Index addend_stride = args.addend.row_stride, c_stride = args.c.row_stride;
  const T* addend = args.addend.data + row * addend_stride + column;
  T* c = args.c.data + row * c_stride + column;
  LK_UNROLL for (int i = 0; i < Height; i++, addend += addend_stride, c += c_stride) {
    LK_UNROLL for (int j = 0; j < Width; j++)
        store_vector(c + j * W, sum[i][j] + load_vector(addend + j * W));
  }
}

// Computes c from `row` on, for columns [first, end). Block heights are balanced (15 rows are 5 + 5
// + 5), because a short block has too few independent sums to saturate the FMA units.
template <int MaxHeight, int Width, int Height = MaxHeight, class T>
void multiply_panels(const GemmArgs<T>& args, Index row, Index first, Index end) {
  for (; args.row_count - row > (Height - 1) * ceil_div(args.row_count - row, MaxHeight);
       row += Height) {
    for (Index column = first; column < end; column += Width * kLanes<T>) {
      if (args.prefetcher)
        args.prefetcher->prefetch_bytes(std::min<Index>(args.depth, 32) * Height * Width * 6);
      multiply_block<Height, Width>(args, row, column);
    }
  }
  if constexpr (Height > 1) {
    if (row < args.row_count) multiply_panels<MaxHeight, Width, Height - 1>(args, row, first, end);
  }
}

// The columns of a panel. AVX-512 has the registers for twice as many vectors.
template <class T>
constexpr int kPanelColumns = (LK_VECTOR_BYTES == 64 ? 4 : 2) * kLanes<T>;

constexpr Index kMaxDepth = 256;  // keeps a panel of b in the L1 cache, and bounds a sum's error

// The matrix-vector case. One column would use one lane, so this vectorizes over a instead. Returns
// the number of rows computed.
template <class T>
Index multiply_column(const GemmArgs<T> args) {
  constexpr int W = kLanes<T>;
  if (args.depth < W || (args.a.column_stride != 1 && args.a.row_stride != 1)) return 0;
  T b[kMaxDepth];
  for (Index d = 0; d < args.depth; d++) b[d] = *args.b.get_pointer(d, 0);
  Index row = 0;
  for (; row + W <= args.row_count; row += W) {
    Vec<T> sum[W] = {}, total{};
    const T* a = args.a.get_pointer(row, 0);
    Index d = 0;
    if (args.a.column_stride == 1) {
      for (; d + W <= args.depth; d += W) {
        LK_UNROLL for (int i = 0; i < W; i++) sum[i] +=
            load_vector(a + i * args.a.row_stride + d) * load_vector(b + d);
      }
      total = sum_lanes_of_each(sum);
    } else {
      for (; d + W <= args.depth; d += W) {
        LK_UNROLL for (int i = 0; i < W; i++) sum[i] +=
            load_vector(a + (d + i) * args.a.column_stride) * b[d + i];
      }
      LK_UNROLL for (int i = 0; i < W; i++) total += sum[i];
    }
    for (; d < args.depth; d++)
      total += gather_lanes(a + d * args.a.column_stride, args.a.row_stride, W) * b[d];
    LK_UNROLL for (int i = 0; i < W; i++) {
      store_vector(args.c.get_pointer(row + i, 0),
                   load_vector(args.addend.get_pointer(row + i, 0)) + total[i]);
    }
  }
  return row;
}

// c = addend + a b. `addend` may be c, or one row with a row stride of 0.
template <class T>
void multiply_matrices(GemmArgs<T> args, Index column_count) {
  constexpr int W = kLanes<T>;
  for (Index remaining_depth = args.depth; remaining_depth > 0; remaining_depth -= kMaxDepth) {
    args.depth = std::min(remaining_depth, kMaxDepth);
    const Index row = column_count == 1 ? multiply_column(args) : 0;
    Index column = 0;
    auto multiply_with_block_shape = [&](auto height, auto width) LK_LAMBDA {
      // Take as many panels as the L1 cache holds, so that stores to c are long and contiguous.
      constexpr Index kBlockColumns = width() * W;
      const Index end =
          column + (ceil_div(column_count, W) * W - column) / kBlockColumns * kBlockColumns;
      const Index max_columns = (args.depth <= 16 ? 16 : args.depth <= 64 ? 4 : 1) * kBlockColumns;
      for (; column < end; column = std::min(column + max_columns, end)) {
        multiply_panels<height(), width()>(args, row, column, std::min(column + max_columns, end));
      }
    };
    // Each shape has enough independent sums to hide the latency of a multiply-add.
    if (args.row_count < 3) multiply_with_block_shape(Constant<2>{}, Constant<6>{});
    if constexpr (kPanelColumns<T> == 4 * W)
      multiply_with_block_shape(Constant<6>{}, Constant<4>{});
    multiply_with_block_shape(Constant<6>{}, Constant<2>{});
    multiply_with_block_shape(Constant<8>{}, Constant<1>{});
    args.a = args.a.get_submatrix(0, args.depth), args.b = args.b.get_submatrix(args.depth, 0),
    args.addend = args.c;
  }
}

// gemm.cpp instantiates these once for all ops.
extern template void multiply_matrices(GemmArgs<float>, Index);
extern template void multiply_matrices(GemmArgs<double>, Index);

// As `multiply_matrices`, for operands that exceed the L1 cache: six rows of a stay in it while b
// streams from the L2 cache, and `args.prefetcher` is drained at a constant rate. The panel of b at
// column j starts at b.get_pointer(0, j), so a b that is packed as [panels, depth, kPanelColumns]
// has the strides (kPanelColumns, depth).
template <class T>
void multiply_streamed(GemmArgs<T> args, Index column_count) {
  constexpr int W = kLanes<T>, P = kPanelColumns<T>, kHeight = 6,
                kPrefetchBytes = P * sizeof(T) / 8;
  constexpr Index kGroupColumns = 512 / sizeof(T);  // with kMaxDepth rows, 128 KB of b
  PrefetchQueue* const prefetcher = std::exchange(args.prefetcher, nullptr);
  // A remainder of 1 to 3 rows is too short a block, so it joins the 6 rows before it.
  const Index remainder = args.row_count % kHeight,
              block_end = std::max<Index>(
                  0, args.row_count - remainder - (remainder > 0 && remainder < 4 ? kHeight : 0)),
              panel_end = ceil_div(column_count, W) * W / P * P;
  for (Index remaining_depth = args.depth; remaining_depth > 0; remaining_depth -= kMaxDepth) {
    args.depth = std::min(remaining_depth, kMaxDepth);
    for (Index first = 0; first < column_count; first += kGroupColumns) {
      const Index end = std::min(first + kGroupColumns, column_count);
      for (Index row = 0; row < block_end; row += kHeight) {
        for (Index column = first; column < std::min(end, panel_end); column += P) {
          const char* address =
              prefetcher ? prefetcher->dequeue_bytes(args.depth * kPrefetchBytes) : nullptr;
          multiply_block<kHeight, P / W, kPrefetchBytes>(
              args, row, column,
              address ? address : reinterpret_cast<const char*>(args.a.get_pointer(row, 0)));
        }
      }
      for (Index column = first; column < end; column += P) {
        const Index row = column < panel_end ? block_end : 0;
        if (row == args.row_count) continue;
        multiply_matrices<T>({args.a.get_submatrix(row, 0),
                              {args.b.get_pointer(0, column), args.b.row_stride},
                              args.addend.get_submatrix(row, column),
                              args.c.get_submatrix(row, column),
                              args.row_count - row,
                              args.depth},
                             std::min<Index>(P, end - column));
      }
    }
    args.a = args.a.get_submatrix(0, args.depth), args.b = args.b.get_submatrix(args.depth, 0),
    args.addend = args.c;
  }
}

// Adds `factor` times the sum of the rows of `matrix` to `addend`, and stores it in `sums`.
template <class T>
void add_column_sums(MatrixView<const T> matrix, Index row_count, Index column_count, T factor,
                     const T* addend, T* sums) {
  multiply_matrices<T>({{&factor, 0, 0}, matrix, {addend, 0}, {sums, 0}, 1, row_count},
                       column_count);
}

// gemm.cpp instantiates these once for all ops.
extern template void multiply_streamed(GemmArgs<float>, Index);
extern template void multiply_streamed(GemmArgs<double>, Index);

}  // namespace lk::LK_ISA
