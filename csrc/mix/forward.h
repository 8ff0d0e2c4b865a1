// The mixer's forward pass: for each row, its matrix times its values.
#pragma once

#include "mix/mixer.h"

namespace lk::LK_ISA {

template <class T>
class MixerForward : Mixer<T> {
  using Base = Mixer<T>;
  using Base::matrix_vectors_, Base::K, Base::N, Base::patch_stride_, Base::thread_count_, Base::W;
  using typename Base::V;

 public:
  LK_NOINLINE explicit MixerForward(const MixForwardArgs& args)
      : Base(args, 1),
        args_(args),
        scratch_(2 * matrix_vectors_ + 2 * N * patch_stride_ / W + ceil_div(K, W),
                 args.thread_count) {}

  void run() const {
    this->prefault_output(args_.out);
    parallel_for_ranges(args_.row_count, thread_count_, [&](Index row, int thread_index) {
      PrefetchQueue prefetcher;
      this->enqueue_next_row({args_.values, args_.out}, row, prefetcher);
      mix_row(row, static_cast<T*>(args_.logits) + row * K, this->get_patches(args_.values, row),
              this->get_patches(args_.out, row), thread_index, prefetcher);
    });
  }

  // Computes one row of the output. The index `row` selects the dropout mask.
  LK_NOINLINE void mix_row(Index row, const T* logits, const TensorRows& values,
                           const TensorRows& out, int thread_index,
                           PrefetchQueue& prefetcher) const {
    V *softmax = scratch_.get_part(thread_index), *mixing = softmax + matrix_vectors_;
    T *patch_scratch = reinterpret_cast<T*>(mixing + matrix_vectors_),
      *weights = patch_scratch + 2 * N * patch_stride_;
    this->build_mixing_matrix(row, logits, weights, softmax, mixing);
    this->multiply_values(this->view_as_matrix(mixing).get_transpose(), values, out, patch_scratch,
                          prefetcher);
  }

 private:
  const MixForwardArgs& args_;
  const Buffer<V> scratch_;
};

// mix/cpu.cpp instantiates these once for all ops.
extern template class MixerForward<float>;
extern template class MixerForward<double>;

}  // namespace lk::LK_ISA
