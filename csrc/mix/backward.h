// The mixer's backward pass. With A the mixing matrix and g the incoming gradient, each row
// recomputes A and its mask, stores dvalues = A' g, and backpropagates dA = g values' through both
// softmaxes.
#pragma once

#include "cpu/partial_sums.h"
#include "mix/mixer.h"

namespace lk::LK_ISA {

template <class T>
class MixerBackward : Mixer<T> {
  using Base = Mixer<T>;
  using Base::row_vectors_, Base::matrix_vectors_, Base::D, Base::K, Base::N, Base::patch_stride_,
      Base::thread_count_, Base::W;
  using typename Base::V;

 public:
  // The operands of one row. `dvalues.data` and `dlogits` are null if not required.
  struct Row {
    Index index;
    const T* logits;
    TensorRows values, grad, dvalues;
    T* dlogits;
  };

  // Consecutive rows that one thread processes in order, with their own sums for the bases.
  struct Slice {
    Index index, first_row, end_row;
    int thread_index;
  };

  // A `slice_count` of 0 selects the count for `run`.
  LK_NOINLINE explicit MixerBackward(const MixBackwardArgs& args, Index slice_count = 0)
      : Base(args, 2),
        args_(args),
        uses_dot_products_(N * N * (0.55 * ceil_div(D, W) + 4) < row_vectors_ * D * (0.55 * N + 2)),
        slice_count_(
            slice_count
                ? slice_count
                : std::max(choose_slice_count(args.row_count, thread_count_, 32, 1, thread_count_),
                           ceil_div(args.row_count, kRowsPerFlush * kFlushesPerSlice))),
        totals_(args.dbases ? K * matrix_vectors_ * W : 0, slice_count_),
        scratch_((3 + K) * matrix_vectors_ + (uses_dot_products_ ? 0 : D * row_vectors_) +
                     2 * N * patch_stride_ / W + 2 * ceil_div(K, W),
                 args.thread_count),
        dot_totals_(uses_dot_products_ ? N * N : 0, args.thread_count) {}

  void run() const {
    this->prefault_output(args_.dvalues);
    parallel_for(slice_count_, thread_count_, [&](Index index, int thread_index) {
      const Slice slice{index, args_.row_count * index / slice_count_,
                        args_.row_count * (index + 1) / slice_count_, thread_index};
      clear_sums(slice);
      T* dlogits = static_cast<T*>(args_.dlogits);
      for (Index row = slice.first_row; row < slice.end_row; row++) {
        PrefetchQueue prefetcher;
        this->enqueue_next_row({args_.grad, args_.dvalues, args_.values}, row, prefetcher);
        backpropagate_row(
            {row, static_cast<T*>(args_.logits) + row * K, this->get_patches(args_.values, row),
             this->get_patches(args_.grad, row), this->get_patches(args_.dvalues, row),
             dlogits ? dlogits + row * K : nullptr},
            slice, prefetcher);
      }
    });
    store_basis_gradient();
  }

  // Call before the first row of `slice`.
  LK_NOINLINE void clear_sums(const Slice& slice) const {
    if (T* totals = totals_.get_slice(slice.index)) fill_zeros(totals, K * matrix_vectors_ * W);
    // dscores, which a product of depth 0 does not write, and the running sums.
    fill_zeros(scratch_.get_part(slice.thread_index) + 2 * matrix_vectors_,
               (1 + K * needs_flush(slice)) * matrix_vectors_);
  }

  LK_NOINLINE void backpropagate_row(const Row& row, const Slice& slice,
                                     PrefetchQueue& prefetcher) const {
    V *softmax = scratch_.get_part(slice.thread_index), *mixing = softmax + matrix_vectors_,
      *dscores = mixing + matrix_vectors_, *running_sums = dscores + matrix_vectors_;
    V* columns = running_sums + K * matrix_vectors_;
    T* patch_scratch = reinterpret_cast<T*>(columns + (uses_dot_products_ ? 0 : D * row_vectors_));
    T *weights = patch_scratch + 2 * N * patch_stride_, *totals = totals_.get_slice(slice.index);

    this->build_mixing_matrix(row.index, row.logits, weights, softmax, mixing);
    const bool is_grad_copied =
        row.dvalues.data && this->multiply_values(this->view_as_matrix(mixing), row.grad,
                                                  row.dvalues, patch_scratch, prefetcher);
    if (!row.dlogits && !totals) return;

    const MatrixView<T> scratch_matrix{patch_scratch, patch_stride_},
        dscore_matrix = this->view_as_matrix(dscores);
    if (uses_dot_products_) {
      const MatrixView<T> grad_matrix =
          is_grad_copied ? scratch_matrix : get_input_matrix(row.grad, scratch_matrix);
      double* dot_totals = dot_totals_.get_part(slice.thread_index);
      fill_zeros(dot_totals, N * N);
      add_dot_products<T>({get_input_matrix(row.values, scratch_matrix.get_submatrix(N, 0)),
                           grad_matrix,
                           {dot_totals, N},
                           ceil_div(D, W)},
                          N, N);
      fill_zeros(dscores, matrix_vectors_);  // the padding may hold the previous row's NaN
      for (Index i = 0; i < N; i++)
        std::copy_n(dot_totals + i * N, N, dscore_matrix.get_pointer(i, 0));
    } else {
      this->transpose_rows(row.grad, columns);
      multiply_matrices<T>({view_or_copy(row.values, scratch_matrix), this->view_as_matrix(columns),
                            this->get_zeros(), dscore_matrix, N, D, &prefetcher},
                           N);
    }
    backpropagate_softmax(softmax, mixing, dscores);
    backpropagate_weights(weights, dscores,
                          needs_flush(slice) ? running_sums : reinterpret_cast<V*>(totals),
                          row.dlogits);
    if (needs_flush(slice) && (row.index + 1 == slice.end_row || row.index % kRowsPerFlush == 0)) {
      add_array(totals, reinterpret_cast<T*>(running_sums), K * matrix_vectors_ * W);
      fill_zeros(running_sums, K * matrix_vectors_);
    }
  }

  // Call after all slices.
  LK_NOINLINE void store_basis_gradient() const {
    if (!args_.dbases) return;
    const V* dbases = reinterpret_cast<const V*>(totals_.reduce_all());
    parallel_for(K, choose_thread_count(4.0 * K * matrix_vectors_, thread_count_),
                 [&](Index k, int) {
                   for (Index v = 0; v < row_vectors_; v++) {
                     const V* source = dbases + k * matrix_vectors_ + v;
                     store_columns<T>(
                         this->get_lane_rows({args_.dbases, kDtype<T>, k * N * N, N, N, N}, v),
                         [source, stride = row_vectors_](Index j) { return source[j * stride]; });
                   }
                 });
  }

 private:
  // The bases' gradient is summed in three levels, which bounds its rounding error.
  static constexpr Index kRowsPerFlush = 128, kFlushesPerSlice = 128;

  bool needs_flush(const Slice& slice) const {
    return args_.dbases && slice.end_row - slice.first_row > kRowsPerFlush;
  }

  // From the gradient of `mixing` to that of the scores, in place.
  void backpropagate_softmax(const V* softmax, const V* mixing, V* __restrict gradient) const {
    for (Index v = 0; v < row_vectors_; v++) {
      V sum{};
      for (Index i = v; i < matrix_vectors_; i += row_vectors_) sum += gradient[i] *= mixing[i];
      for (Index i = v; i < matrix_vectors_; i += row_vectors_) gradient[i] -= softmax[i] * sum;
    }
  }

  // Adds the gradient of the bases to `sums` unless it is null, and stores `dlogits` likewise.
  // `weights` must hold 2 K values.
  void backpropagate_weights(T* weights, const V* dscores, V* __restrict sums, T* dlogits) const {
    T *dweights = weights + K, mean = 0;
    for_each_unrolled_chunk<4>(
        0, K, [&, matrix_vectors = matrix_vectors_](auto count, Index k) LK_LAMBDA {
          constexpr int kCount = count();
          const V* basis = this->get_basis(k);
          V dot[kCount] = {}, weight[kCount];
          LK_UNROLL for (int j = 0; j < kCount; j++) weight[j] = broadcast_scalar(weights[k + j]);
          for (Index i = 0; i < matrix_vectors; i++) {
            const V dscore = dscores[i];
            LK_UNROLL for (int j = 0; j < kCount; j++) {
              dot[j] += dscore * basis[j * matrix_vectors + i];
              if (sums) sums[(k + j) * matrix_vectors + i] += dscore * weight[j];
            }
          }
          LK_UNROLL for (int j = 0; j < kCount; j++) {
            mean += weights[k + j] * (dweights[k + j] = sum_lanes(dot[j]));
          }
        });
    if (dlogits) {
      for (Index k = 0; k < K; k++) dlogits[k] = weights[k] * (dweights[k] - mean);
    }
  }

  const MixBackwardArgs& args_;
  const bool uses_dot_products_;  // whether that is cheaper for dA than transposing g
  const Index slice_count_;
  const PartialSums<T> totals_;
  const Buffer<V> scratch_;
  const Buffer<double> dot_totals_;
};

// mix/cpu.cpp instantiates these once for all ops.
extern template class MixerBackward<float>;
extern template class MixerBackward<double>;

}  // namespace lk::LK_ISA
