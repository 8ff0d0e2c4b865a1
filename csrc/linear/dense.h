// A dense layer on one block of rows. The activation, the dropout mask and the residual are applied
// while the product is in the cache. No mask is stored.
//
// The rows of each matrix are padded to whole vectors, except those of the forward pass's input.
#pragma once

#include "cpu/activation.h"
#include "cpu/dropout.h"
#include "cpu/gemm.h"
#include "cpu/partial_sums.h"
#include "linear/arguments.h"

namespace lk::LK_ISA {

struct IndexRange {
  Index first, count;
};

// Contiguous rows of a tensor of T.
template <class T>
TensorRows get_tensor_rows(void* data, IndexRange rows, Index width) {
  return {data, kDtype<T>, rows.first * width, rows.count, width, width};
}

// Stores dropout(activation(z)) + residual to y. `slope` and `residual` may have null data.
template <class T, class Function>
void apply_epilogue(const DenseParameters& layer, IndexRange rows, const MatrixView<const T> z,
                    const MatrixView<const T> residual, const MatrixView<T> y,
                    const MatrixView<T> slope, Function activation) {
  const Dropout dropout = layer.dropout;
  for (Index i = 0, end = layer.output_size; i < rows.count; i++) {
    const DropoutMask<T> mask(dropout, rows.first + i, 1);
    for (Index j = 0; j < end; j += kLanes<T>) {
      const auto result = activation(load_vector(z.get_pointer(i, 0) + j));
      const Vec<T> factor = dropout.seed ? mask(j) : broadcast_scalar(T(1));
      Vec<T> value = result.value * factor;
      if (residual.data) value += load_vector(residual.get_pointer(i, 0) + j);
      store_vector(y.get_pointer(i, 0) + j, value);
      if (slope.data) store_vector(slope.get_pointer(i, 0) + j, result.slope * factor);
    }
  }
}

// As `apply_epilogue`, without an activation.
template <class T>
void apply_dropout(const DenseParameters& layer, IndexRange rows, MatrixView<const T> z,
                   MatrixView<const T> residual, MatrixView<T> y) {
  apply_epilogue<T>(layer, rows, z, residual, y, {},
                    [](Vec<T> v) LK_LAMBDA { return ActivationResult<Vec<T>>{v, v}; });
}

template <class T>
class DenseForward {
  static constexpr int W = kLanes<T>, P = kPanelColumns<T>;

 public:
  // Packs the weight, unless it is null.
  LK_NOINLINE DenseForward(const DenseParameters& layer, int thread_count)
      : layer_(layer),
        I(layer.input_size),
        O(layer.output_size),
        packed_(layer.weight ? ceil_div(O, P) * P * I : 0),
        bias_(ceil_div(O, W) * W) {
    // A task is a whole panel, since its vectors share cache lines.
    parallel_for_ranges(layer.weight ? ceil_div(O, P) : 0,
                        choose_thread_count(0.5 * I * O, thread_count),
                        [&](Index panel, int) { pack_panel(panel); });
    fill_zeros(bias_.get_part(), ceil_div(O, W) * W);
    if (layer.bias) std::copy_n(static_cast<T*>(layer.bias), O, bias_.get_part());
  }

  // Computes y, and `slope` unless its data is null. `rows.first` selects the dropout mask.
  LK_NOINLINE void compute_block(IndexRange rows, MatrixView<const T> x, MatrixView<T> y,
                                 PrefetchQueue prefetcher = {}, MatrixView<const T> residual = {},
                                 MatrixView<T> slope = {}) const {
    multiply_streamed<T>(
        {x, {packed_.get_part(), P, I}, {bias_.get_part(), 0}, y, rows.count, I, &prefetcher}, O);
    finish_block(rows, y, residual, slope);
  }

  // The part of `compute_block` that follows the product, in place.
  LK_NOINLINE void finish_block(IndexRange rows, MatrixView<T> y, MatrixView<const T> residual,
                                MatrixView<T> slope) const {
    dispatch_activation(layer_.activation, [&](auto activation) {
      apply_epilogue<T>(layer_, rows, y, residual, y, slope, activation);
    });
    if (layer_.activation == Activation::none && (layer_.dropout.seed || residual.data))
      apply_dropout<T>(layer_, rows, y, residual, y);
  }

 private:
  void pack_panel(Index panel) const {
    for (Index o = panel * P; o < std::min(panel * P + P, O); o += W) {
      T* destination = packed_.get_part() + panel * P * I + o % P;
      load_columns<T>(
          get_tensor_rows<T>(layer_.weight, {o, std::min<Index>(W, O - o)}, I),
          [destination](Index i, Vec<T> column) { store_vector(destination + i * P, column); });
    }
  }

  const DenseParameters layer_;
  const Index I, O;
  const Buffer<T> packed_, bias_;
};

// With g the gradient before the activation: dx = g weight, dweight = g' x, dbias = g' 1.
// Each slice of the rows has its own sums. `columns` are those of x, and start at a whole panel.
template <class T>
class DenseBackward {
  static constexpr int W = kLanes<T>, P = kPanelColumns<T>;

 public:
  LK_NOINLINE DenseBackward(const DenseParameters& layer, bool needs_dx, Index slice_count,
                            int thread_count)
      : layer_(layer),
        I(layer.input_size),
        O(layer.output_size),
        sum_stride_(get_padded_stride<T>(I)),
        thread_count_(choose_thread_count(0.5 * I * O, thread_count)),
        packed_(needs_dx ? ceil_div(I, P) * P * O : 0),
        zeros_(sum_stride_),
        weight_sums_(layer.dweight ? O * sum_stride_ : 0, slice_count),
        bias_sums_(layer.dbias ? ceil_div(O, W) * W : 0, slice_count) {
    fill_zeros(zeros_.get_part(), sum_stride_);
    parallel_for_ranges(needs_dx ? ceil_div(I, P) : 0, thread_count_, [&](Index panel, int) {
      copy_rows<T>({layer.weight, kDtype<T>, panel * P, O, std::min<Index>(P, I - panel * P), I},
                   {packed_.get_part() + panel * P * O, P});
    });
  }

  IndexRange get_all_columns() const { return {0, I}; }

  LK_NOINLINE void clear_sums(Index slice, IndexRange columns) const {
    for (Index o = 0; layer_.dweight && o < O; o++) {
      fill_zeros(weight_sums_.get_slice(slice, o * sum_stride_ + columns.first),
                 ceil_div(columns.count, W) * W);
    }
    if (layer_.dbias && columns.first == 0)
      fill_zeros(bias_sums_.get_slice(slice), ceil_div(O, W) * W);
  }

  // Computes g from the gradient of the output, which may be g itself. `slope` is the forward
  // pass's, or has null data if there is no activation.
  LK_NOINLINE void backpropagate_epilogue(IndexRange rows, MatrixView<const T> grad,
                                          MatrixView<const T> slope, MatrixView<T> g) const {
    if (!slope.data) {
      if (layer_.dropout.seed || grad.data != g.data) apply_dropout<T>(layer_, rows, grad, {}, g);
      return;
    }
    for (Index i = 0, end = O; i < rows.count; i++) {
      for (Index j = 0; j < end; j += W) {
        store_vector(g.get_pointer(i, 0) + j,
                     apply_slope(load_vector(grad.get_pointer(i, 0) + j),
                                 load_vector(slope.get_pointer(i, 0) + j)));
      }
    }
  }

  // `x` holds only `columns`.
  LK_NOINLINE void add_parameter_gradients(Index slice, Index row_count, IndexRange columns,
                                           MatrixView<T> g, MatrixView<const T> x,
                                           PrefetchQueue prefetcher = {}) const {
    if (T* sums = bias_sums_.get_slice(slice); sums && columns.first == 0)
      add_column_sums<T>(g, row_count, O, 1, sums, sums);
    if (const MatrixView<T> sums{weight_sums_.get_slice(slice, columns.first), sum_stride_};
        sums.data) {
      multiply_streamed<T>({g.get_transpose(), x, sums, sums, O, row_count, &prefetcher},
                           columns.count);
    }
  }

  // dx = addend + g weight. Both hold only `columns`, and `addend` may have null data.
  LK_NOINLINE void compute_input_gradient(Index row_count, IndexRange columns,
                                          MatrixView<const T> g, MatrixView<T> dx,
                                          PrefetchQueue prefetcher = {},
                                          MatrixView<const T> addend = {}) const {
    multiply_streamed<T>({g,
                          {packed_.get_part() + columns.first * O, P, O},
                          addend.data ? addend : MatrixView<const T>{zeros_.get_part(), 0},
                          dx,
                          row_count,
                          O,
                          &prefetcher},
                         columns.count);
  }

  // Call after all slices.
  LK_NOINLINE void store_parameter_gradients() const {
    parallel_for_ranges(layer_.dweight ? O : 0, thread_count_, [&](Index o, int) {
      std::copy_n(weight_sums_.reduce_range(o * sum_stride_, I), I,
                  static_cast<T*>(layer_.dweight) + o * I);
    });
    if (layer_.dbias) std::copy_n(bias_sums_.reduce_all(), O, static_cast<T*>(layer_.dbias));
  }

 private:
  const DenseParameters layer_;
  const Index I, O, sum_stride_;
  const int thread_count_;
  const Buffer<T> packed_, zeros_;
  const PartialSums<T> weight_sums_, bias_sums_;
};

// A queue of the `tensor_rows` that are small enough to prefetch.
inline PrefetchQueue create_prefetcher(std::initializer_list<TensorRows> tensor_rows) {
  PrefetchQueue prefetcher;
  for (const TensorRows& rows : tensor_rows) enqueue_prefetch(rows, prefetcher);
  return prefetcher;
}

// linear/cpu.cpp instantiates these once for all ops.
extern template class DenseForward<float>;
extern template class DenseForward<double>;
extern template class DenseBackward<float>;
extern template class DenseBackward<double>;

}  // namespace lk::LK_ISA
