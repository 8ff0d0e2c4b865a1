// Transposes rows between a tensor and a tile, in which each SIMD lane holds one row.
//
// All lanes of a tile run the same scalar algorithm, so it needs no shuffles, supports any row
// length, and cannot propagate a NaN between rows.
#pragma once

#include <algorithm>

#include "cpu/rows.h"

namespace lk::LK_ISA {

// Calls consume(p, column p) for at most kLanes<T> rows. Lanes past the last row are zero.
template <class T, class Consume>
LK_INLINE void load_columns(const TensorRows rows, Consume consume) {
  constexpr int W = kLanes<T>;
  dispatch_dtype<T>(rows.dtype, rows.data, [&](auto* data) LK_LAMBDA {
    const auto* first = data + rows.offset;
    Index p = 0;
    if (rows.column_stride == 1 && rows.length >= W) {
      auto transpose_block = [&](Index start, int skip_count, Index count) LK_LAMBDA {
        Vec<T> v[W];
        LK_UNROLL for (int r = 0; r < W; r++) {
          v[r] = r < count ? load_vector(first + r * rows.row_stride + start) : Vec<T>{};
        }
        transpose_vectors(v);
        LK_UNROLL for (int i = 0; i < W; i++) {
          if (i >= skip_count) consume(start + i, v[i]);
        }
      };
      if (rows.count == W) {
        for (; p + W <= rows.length; p += W) transpose_block(p, 0, W);
      }
      for (; p < rows.length; p += W) {
        const Index start = std::min(p, rows.length - W);
        transpose_block(start, p - start, rows.count);
      }
    } else if (rows.row_stride == 1 && rows.count == W) {
      for (; p < rows.length; p++) consume(p, load_vector(first + p * rows.column_stride));
    } else {
      for (; p < rows.length; p++)
        consume(p, gather_lanes(first + p * rows.column_stride, rows.row_stride, rows.count));
    }
  });
}

// Stores produce(p) to column p of `rows`, whose column stride must be 1. It may call produce twice
// for one p.
template <class T, class Produce>
LK_INLINE void store_columns(const TensorRows rows, Produce produce) {
  constexpr int W = kLanes<T>;
  dispatch_dtype<T>(rows.dtype, rows.data, [&](auto* data) LK_LAMBDA {
    auto* first = data + rows.offset;
    if (rows.length >= W) {
      auto transpose_block = [&](Index start, Index count) LK_LAMBDA {
        Vec<T> v[W];
        LK_UNROLL for (int i = 0; i < W; i++) v[i] = produce(start + i);
        transpose_vectors(v);
        LK_UNROLL for (int r = 0; r < W; r++) {
          if (r < count) store_vector(first + r * rows.row_stride + start, v[r]);
        }
      };
      Index p = 0;
      if (rows.count == W) {
        for (; p + W <= rows.length; p += W) transpose_block(p, W);
      }
      for (; p < rows.length; p += W) transpose_block(std::min(p, rows.length - W), rows.count);
    } else {
      for (Index p = 0; p < rows.length; p++)
        scatter_lanes(first + p, rows.row_stride, rows.count, produce(p));
    }
  });
}

// Adds the lanes of each sums[i] to totals[i], and clears the sums.
template <class T>
void flush_lane_sums(Vec<T>* sums, Index count, double* totals) {
  constexpr int W = kLanes<T>;
  Index p = 0;
  for (; p + W <= count; p += W) {
    Vec<T> v[W];
    LK_UNROLL for (int i = 0; i < W; i++) v[i] = std::exchange(sums[p + i], Vec<T>{});
    T lane_sums[W];
    store_unaligned(lane_sums, sum_lanes_of_each(v));
    for (int i = 0; i < W; i++) totals[p + i] += lane_sums[i];
  }
  for (; p < count; p++) {
    const Vec<T> v = std::exchange(sums[p], Vec<T>{});
    for (int i = 0; i < W; i++) totals[p] += v[i];
  }
}

}  // namespace lk::LK_ISA
