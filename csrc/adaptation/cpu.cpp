// The channel adaptation of TStruct's head. A row of `projected` is the shared output, followed by
// the low-rank features [bases, rank]. With w the weights of the row's channel:
//
//   blended = w' features,   coefficients = w blended,   y = shared + flatten(coefficients) up.
//
// The last product is the input gradient of a dense layer whose weight is `up`.
#include "cpu/entry_points.h"
#include "linear/dense.h"

namespace lk::LK_ISA {
namespace {

template <class T>
class Adaptation {
 public:
  explicit Adaptation(const AdaptationArgs& args)
      : args_(args),
        K(args.basis_count),
        R(args.rank),
        H(args.output_size),
        thread_count_(choose_thread_count(args.row_count * (H / kLanes<T> + 2.0) * K * R / 2,
                                          args.thread_count)),
        block_count_(ceil_div(args.row_count, kBlockRows)),
        stride_(get_padded_stride<T>(std::max(H, K * R))),
        up_{H, K * R, Activation::none, {}, args.up, nullptr, args.dup, nullptr},
        scratch_(4 * kBlockRows * stride_, thread_count_) {}

  void run_forward() const {
    const DenseBackward<T> up(up_, true, 1, thread_count_);
    parallel_for_ranges(block_count_, thread_count_, [&](Index block, int thread_index) {
      const IndexRange rows = get_block_rows(block);
      const MatrixView<T> blended = get_scratch(thread_index, 0),
                          coefficients = get_scratch(thread_index, 1),
                          y = get_scratch(thread_index, 2);
      compute_coefficients(rows, blended, coefficients);
      copy_rows(get_shared_columns(args_.projected, rows), y);
      up.compute_input_gradient(rows.count, up.get_all_columns(), coefficients, y, {}, y);
      store_rows(y, get_tensor_rows<T>(args_.y, rows, H));
    });
  }

  void run_backward() const {
    const Index slice_count =
                    choose_slice_count(args_.row_count, thread_count_, 4096, 1, thread_count_),
                weight_count = args_.channel_count * K;
    const DenseForward<T> up_transpose(up_, thread_count_);
    const DenseBackward<T> up(up_, false, slice_count, thread_count_);
    const PartialSums<T> weight_sums(args_.dweights, weight_count, slice_count, 1);
    parallel_for_ranges(slice_count, thread_count_, [&](Index slice, int thread_index) {
      const MatrixView<T> blended = get_scratch(thread_index, 0),
                          coefficients = get_scratch(thread_index, 1),
                          dcoefficients = get_scratch(thread_index, 2);
      T* dweights = weight_sums.get_slice(slice);
      if (dweights) fill_zeros(dweights, weight_count);
      up.clear_sums(slice, up.get_all_columns());
      for (Index block = block_count_ * slice / slice_count;
           block < block_count_ * (slice + 1) / slice_count; block++) {
        const IndexRange rows = get_block_rows(block);
        const MatrixView<T> dy =
            get_input_matrix(get_tensor_rows<T>(args_.y, rows, H), get_scratch(thread_index, 3));
        compute_coefficients(rows, blended, coefficients);
        up.add_parameter_gradients(slice, rows.count, up.get_all_columns(), coefficients, dy);
        up_transpose.compute_block(rows, dy, dcoefficients);
        if (args_.dprojected) store_rows(dy, get_shared_columns(args_.dprojected, rows));
        for (Index i = 0; i < rows.count; i++) {
          backpropagate_row(rows.first + i, blended.get_pointer(i, 0),
                            dcoefficients.get_pointer(i, 0), coefficients.get_pointer(i, 0),
                            dweights);
        }
      }
    });
    up.store_parameter_gradients();
    weight_sums.reduce_all();
  }

 private:
  static constexpr Index kBlockRows = 48;

  // vector = weights' matrix, for a matrix [K, R].
  void blend_bases(const T* weights, const T* matrix, T* __restrict vector) const {
    std::fill_n(vector, R, T(0));
    for (Index k = 0; k < K; k++) {
      for (Index j = 0; j < R; j++) vector[j] += weights[k] * matrix[k * R + j];
    }
  }

  // The transpose of `blend_bases`: matrix = weights vector.
  void expand_bases(const T* weights, const T* vector, T* __restrict matrix) const {
    for (Index k = 0; k < K; k++) {
      for (Index j = 0; j < R; j++) matrix[k * R + j] = weights[k] * vector[j];
    }
  }

  void compute_coefficients(IndexRange rows, MatrixView<T> blended,
                            MatrixView<T> coefficients) const {
    for (Index i = 0; i < rows.count; i++) {
      const T* weights = get_weights(args_.weights, rows.first + i);
      blend_bases(weights, get_features(args_.projected, rows.first + i),
                  blended.get_pointer(i, 0));
      expand_bases(weights, blended.get_pointer(i, 0), coefficients.get_pointer(i, 0));
    }
  }

  // Stores the gradient of the row's features, and adds to `dweights` unless it is null.
  // `dblended` is scratch memory.
  void backpropagate_row(Index row, const T* blended, const T* dcoefficients, T* dblended,
                         T* dweights) const {
    const T *weights = get_weights(args_.weights, row),
            *features = get_features(args_.projected, row);
    blend_bases(weights, dcoefficients, dblended);
    if (args_.dprojected) expand_bases(weights, dblended, get_features(args_.dprojected, row));
    for (Index k = 0; dweights && k < K; k++) {
      T sum = 0;
      for (Index j = 0; j < R; j++)
        sum += dcoefficients[k * R + j] * blended[j] + features[k * R + j] * dblended[j];
      get_weights(dweights, row)[k] += sum;
    }
  }

  IndexRange get_block_rows(Index block) const {
    return {block * kBlockRows, std::min(kBlockRows, args_.row_count - block * kBlockRows)};
  }

  MatrixView<T> get_scratch(int thread_index, Index matrix_index) const {
    return {scratch_.get_part(thread_index) + matrix_index * kBlockRows * stride_, stride_};
  }

  TensorRows get_shared_columns(void* projected, IndexRange rows) const {
    TensorRows columns = get_tensor_rows<T>(projected, rows, H + K * R);
    columns.length = H;
    return columns;
  }

  T* get_features(void* projected, Index row) const {
    return static_cast<T*>(projected) + row * (H + K * R) + H;
  }

  T* get_weights(void* weights, Index row) const {
    return static_cast<T*>(weights) + row % args_.channel_count * K;
  }

  const AdaptationArgs& args_;
  const Index K, R, H;
  const int thread_count_;
  const Index block_count_, stride_;
  const DenseParameters up_;
  const Buffer<T> scratch_;
};

}  // namespace

void run_adaptation_forward(const AdaptationArgs& args) {
  dispatch_compute_type(args.dtype,
                        [&](auto zero) { Adaptation<decltype(zero)>(args).run_forward(); });
}

void run_adaptation_backward(const AdaptationArgs& args) {
  dispatch_compute_type(args.dtype,
                        [&](auto zero) { Adaptation<decltype(zero)>(args).run_backward(); });
}

}  // namespace lk::LK_ISA
