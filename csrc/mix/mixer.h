// Builds one row's mixing matrix in the L1 cache. It is never written to a tensor.
//
// Matrices are transposed, as [source patch, target patch], with targets in the SIMD lanes, so that
// the softmax over sources needs no reduction across lanes.
#pragma once

#include <numeric>

#include "cpu/activation.h"
#include "cpu/dot_products.h"
#include "cpu/dropout.h"
#include "cpu/memory.h"
#include "mix/arguments.h"

namespace lk::LK_ISA {

template <class T>
class Mixer {
 protected:
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;

  // `product_count` is the number of matrix products per row, for the cost estimate.
  Mixer(const MixArgs& args, int product_count)
      : K(args.basis_count),
        N(args.patch_count),
        D(args.width),
        row_vectors_(ceil_div(N, W)),
        matrix_vectors_(N * row_vectors_),
        patch_stride_(get_padded_stride<T>(D)),
        thread_count_(choose_thread_count(
            args.row_count *
                (product_count * (N + 4.0) * N * D / (2 * W) + matrix_vectors_ * (K + 12.0)),
            int(std::min<Index>(args.thread_count, args.row_count)))),
        args_(args),
        bases_(K * matrix_vectors_),
        zeros_(get_padded_stride<T>(std::max(N, D))) {
    fill_zeros(zeros_.get_part(), get_padded_stride<T>(std::max(N, D)));
    parallel_for(K, choose_thread_count(4.0 * K * matrix_vectors_, thread_count_),
                 [&](Index k, int) {
                   transpose_rows({args.bases, kDtype<T>, k * N * N, N, N, N},
                                  bases_.get_part() + k * matrix_vectors_);
                 });
  }

  // Stores column d of the N rows in the `row_vectors_` vectors from columns[d * row_vectors_].
  void transpose_rows(const TensorRows& rows, V* columns) const {
    for (Index v = 0; v < row_vectors_; v++) {
      load_columns<T>(get_lane_rows(rows, v),
                      [destination = columns + v, stride = row_vectors_](Index d, V column) {
                        destination[d * stride] = column;
                      });
    }
  }

  // The rows that are in the lanes of vector v.
  TensorRows get_lane_rows(TensorRows rows, Index v) const {
    rows.offset += v * W * rows.row_stride;
    rows.count = std::min<Index>(W, N - v * W);
    return rows;
  }

  // Computes the K `weights` of the bases, the `softmax` over sources of their weighted sum, and
  // `mixing`, which is that after dropout. `weights` must be padded to whole vectors.
  void build_mixing_matrix(Index row, const T* logits, T* __restrict weights, V* __restrict softmax,
                           V* __restrict mixing) const {
    const T max_logit = *std::max_element(logits, logits + K);
    for (Index k = 0; k < K; k += W) {
      // The zeros past the last logit may overflow, but are not used.
      store_vector(weights + k,
                   compute_nonpositive_exp(gather_lanes(logits + k, 1, K - k) - max_logit));
    }
    const T normalizer = 1 / std::accumulate(weights, weights + K, T(0));
    for (Index k = 0; k < K; k += W)
      store_vector(weights + k, load_vector(weights + k) * normalizer);

    for (Index i = 0; i < matrix_vectors_; i++) softmax[i] = get_basis(0)[i] * weights[0];
    for_each_unrolled_chunk<4>(1, K, [&](auto count, Index k) LK_LAMBDA {
      constexpr int kCount = count();
      const V* first = get_basis(k);
      for (Index i = 0, matrix_vectors = matrix_vectors_; i < matrix_vectors; i++) {
        V sum = softmax[i];
        LK_UNROLL for (int j = 0; j < kCount; j++) sum +=
            first[j * matrix_vectors + i] * weights[k + j];
        softmax[i] = sum;
      }
    });
    const DropoutMask<T> mask(args_.dropout, row, N);
    for (Index v = 0; v < row_vectors_; v++) {
      V max_score = softmax[v], sum{};
      for (Index i = v; i < matrix_vectors_; i += row_vectors_)
        max_score = softmax[i] > max_score ? softmax[i] : max_score;
      for (Index i = v; i < matrix_vectors_; i += row_vectors_)
        sum += softmax[i] = compute_nonpositive_exp(softmax[i] - max_score);
      const V inverse_sum = 1 / sum;
      for (Index i = v, source = 0; i < matrix_vectors_; i += row_vectors_, source++) {
        softmax[i] *= inverse_sum;
        mixing[i] = args_.dropout.seed ? softmax[i] * mask(v * W * N + source) : softmax[i];
      }
    }
  }

  const V* get_basis(Index k) const { return bases_.get_part() + k * matrix_vectors_; }
  MatrixView<T> view_as_matrix(V* data) const {
    return {reinterpret_cast<T*>(data), row_vectors_ * W};
  }
  MatrixView<const T> get_zeros() const { return {zeros_.get_part(), 0}; }

  TensorRows get_patches(const PatchTensor& tensor, Index row) const {
    const auto [row_stride, patch_stride, stride] = tensor.strides;
    return {tensor.data,  args_.dtype, row * row_stride, row < args_.row_count ? N : 0, D,
            patch_stride, stride};
  }

  // Enqueues row + 1 for prefetching, unless rows are too small to benefit.
  void enqueue_next_row(std::initializer_list<PatchTensor> tensors, Index row,
                        PrefetchQueue& prefetcher) const {
    if (N * D < 256) return;
    for (const PatchTensor& tensor : tensors)
      enqueue_prefetch(get_patches(tensor, row + 1), prefetcher);
  }

  // output_rows = matrix @ input_rows. `patch_scratch` holds two padded copies of a row's patches.
  // Returns whether it now starts with a copy of `input_rows`.
  bool multiply_values(MatrixView<T> matrix, const TensorRows& input_rows,
                       const TensorRows& output_rows, T* patch_scratch,
                       PrefetchQueue& prefetcher) const {
    const MatrixView<T> scratch_matrix{patch_scratch, patch_stride_};
    if (args_.dtype == kDtype<T> && input_rows.column_stride == 1 && D >= W) {
      const MatrixView<T> source = view_or_copy(input_rows, scratch_matrix),
                          target = view_or_copy(output_rows, scratch_matrix);
      multiply_matrices<T>({matrix, source, get_zeros(), target, N, N, &prefetcher}, D / W * W);
      // The last vector overlaps the one before.
      if (D % W)
        multiply_matrices<T>({matrix, source.get_submatrix(0, D - W), get_zeros(),
                              target.get_submatrix(0, D - W), N, N},
                             W);
      return false;
    }
    const MatrixView<T> target = get_output_matrix(output_rows, scratch_matrix.get_submatrix(N, 0));
    multiply_matrices<T>(
        {matrix, copy_rows(input_rows, scratch_matrix), get_zeros(), target, N, N, &prefetcher}, D);
    store_rows(target, output_rows);
    return true;
  }

  void prefault_output(const PatchTensor& tensor) const {
    prefault_pages(tensor.data, args_.row_count * N * D * get_element_bytes(args_.dtype),
                   thread_count_);
  }

  const Index K, N, D;
  const Index row_vectors_, matrix_vectors_;  // vectors per matrix row, and per matrix
  const Index patch_stride_;                  // of a copy of a row's patches
  const int thread_count_;

 private:
  const MixArgs& args_;
  Buffer<V> bases_;
  Buffer<T> zeros_;
};

}  // namespace lk::LK_ISA
