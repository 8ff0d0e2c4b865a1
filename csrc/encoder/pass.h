// What both passes of the fused encoder layer share: tiles of series and their activations.
#pragma once

#include "encoder/arguments.h"
#include "linear/dense.h"
#include "mix/arguments.h"

namespace lk::LK_ISA {

template <class T>
class EncoderPass {
 protected:
  static constexpr int W = kLanes<T>;

  // The matrices that the backward pass reads. `embedded` is stored only with an embedding.
  struct Activations {
    MatrixView<T> embedded, values, mixed, hidden, slope;  // a row per patch
    MatrixView<T> mean, router_hidden, logits;             // a row per series
  };

  explicit EncoderPass(const EncoderArgs& args)
      : args_(args),
        N(args.patch_count),
        D(args.width),
        has_embedding_(args.embedding.weight != nullptr),
        thread_count_(choose_thread_count(
            double(args.series_count) * N * D * (D + 2 * args.hidden_size) / (2 * W),
            int(std::min<Index>(args.thread_count, args.series_count)))),
        tile_series_(std::max<Index>(
            1, std::min(kMaxTileRows / N, ceil_div(args.series_count, thread_count_)))) {}

  // The elements per series of the saved tensor, as `EncoderProblem.saved_shape` counts them.
  Index count_saved_elements() const {
    return N * ((2 + has_embedding_) * args_.width_stride + 2 * args_.hidden_stride) +
           args_.width_stride + args_.router_stride + args_.basis_stride;
  }

  // The activations from series `first` on, in a buffer for `series_count` series.
  Activations view_activations(T* data, Index series_count, Index first) const {
    auto take_matrix = [&](Index rows_per_series, Index stride) {
      const MatrixView<T> matrix{data + first * rows_per_series * stride, stride};
      data += series_count * rows_per_series * stride;
      return matrix;
    };
    return {take_matrix(N * has_embedding_, args_.width_stride),
            take_matrix(N, args_.width_stride),
            take_matrix(N, args_.width_stride),
            take_matrix(N, args_.hidden_stride),
            take_matrix(N, args_.hidden_stride),
            take_matrix(1, args_.width_stride),
            take_matrix(1, args_.router_stride),
            take_matrix(1, args_.basis_stride)};
  }

  Activations view_saved(Index first_series) const {
    return view_activations(static_cast<T*>(args_.saved), args_.series_count, first_series);
  }

  // The series of the tile that starts at `first`, in a slice that ends at `end`.
  IndexRange get_tile(Index first, Index end) const {
    return {first, std::min(tile_series_, end - first)};
  }

  IndexRange get_patch_rows(IndexRange series) const {
    return {series.first * N, series.count * N};
  }

  // The rows of `matrix` with their padding, for prefetching.
  static TensorRows get_padded_rows(MatrixView<T> matrix, Index row_count) {
    return get_tensor_rows<T>(matrix.data, {0, row_count}, matrix.row_stride);
  }

  // The patches of one series of a tile.
  TensorRows get_patches(MatrixView<T> matrix, Index series) const {
    return {matrix.data, kDtype<T>, series * N * matrix.row_stride, N, D, matrix.row_stride};
  }

  MixArgs create_mix_args() const {
    return {{args_.series_count, args_.basis_count, N, D, args_.dtype},
            thread_count_,
            false,
            {},
            nullptr,
            args_.bases,
            args_.mixer_dropout};
  }

  // Replaces each vector a of `matrix` by f(a, the same vector of `other`).
  template <class F>
  static void combine_matrices(MatrixView<T> matrix, MatrixView<T> other, Index row_count,
                               Index column_count, F f) {
    for (Index i = 0; i < row_count; i++) {
      T *row = matrix.get_pointer(i, 0), *other_row = other.get_pointer(i, 0);
      for (Index j = 0; j < column_count; j += W)
        store_vector(row + j, f(load_vector(row + j), load_vector(other_row + j)));
    }
  }

  const EncoderArgs& args_;
  const Index N, D;
  const bool has_embedding_;
  const int thread_count_;
  const Index tile_series_;

 private:
  static constexpr Index kMaxTileRows = 96;
};

}  // namespace lk::LK_ISA
