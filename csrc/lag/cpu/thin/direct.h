// The thin route for a few rows, which cannot amortize building a matrix. It applies
// the scales to the rows and to the results, and correlates with k, vectorized along the long side.
//
// For short index s of S and long index j, a pair's matrix is
// short_scales[s] * lags[j + S - 1 - s] * long_scales[j], where `lags` is k, reversed if the long
// side is the input. If S is 1, the long scales are folded into `lags`, which saves two passes.
#pragma once

#include "cpu/dot_products.h"
#include "lag/cpu/pair_slices.h"

namespace lk::LK_ISA {

template <class T>
class DirectSums : PairSlicePass<T> {
  using Base = PairSlicePass<T>;
  using Base::input_, Base::output_, Base::pair_count_, Base::parameters_, Base::slice_count_;
  using Base::plan_, Base::row_count_, Base::stride_, Base::thread_count_, Base::W;
  using typename Base::MapLayout, typename Base::V;

 public:
  DirectSums(const LagPlan& plan, const LagArgs& args, int thread_count)
      : Base(plan, args, 1, thread_count),
        has_long_output_(plan.has_long_output()),
        long_side_(has_long_output_ ? output_ : input_),
        short_side_(has_long_output_ ? input_ : output_),
        parameter_dtype_(args.has_half_parameters ? plan.dtype : kDtype<T>),
        folds_long_scales_(short_side_.length == 1 && long_side_.length >= W &&
                           get_scale(parameters_, long_side_)),
        vector_count_(ceil_div(long_side_.length, W)),
        short_stride_(get_padded_stride<T>(short_side_.length)),
        padded_stride_(stride_ + 2 * short_stride_),
        scratch_((3 + row_count_) * (padded_stride_ + short_stride_), slice_count_),
        dot_totals_(row_count_ * short_side_.length, slice_count_) {}

  void run(const LagForwardArgs& args) const {
    const Buffer<T> x = this->copy_maps(args.x, input_, {}),
                    partials = this->allocate_partials(output_);
    for_each_pair(partials, output_, [&](const PairContext& context, MatrixView<T> y) {
      const MatrixView<T> x_rows = get_pair_rows(x.get_part(), input_, context.pair);
      if (has_long_output_) {
        scale_rows(x_rows, context.short_scales, context.short_rows, short_side_.length);
        multiply_short_to_long(context, y, {});
      } else {
        multiply_long_to_short(context, scale_long_rows(context, x_rows), y, {});
      }
    });
    this->store_output(args, partials, parameter_dtype_);
  }

  void run(const LagBackwardArgs& args) const {
    const LagParameters& gradients = args.gradients;
    const Buffer<T> x = this->copy_maps(args.x, input_, {}),
                    g = this->copy_maps(args.grad, output_, args.slope),
                    partials = this->allocate_partials(input_);
    void *const dlong = get_scale(gradients, long_side_), *const dshort =
                                                              get_scale(gradients, short_side_);
    prefault_gradient(gradients.k, plan_.get_lag_count());
    prefault_gradient(dlong, long_side_.length);
    for_each_pair(partials, input_, [&](const PairContext& context, MatrixView<T> dx_partials) {
      const Index pair = context.pair;
      const MatrixView<T> long_rows = get_pair_rows((has_long_output_ ? g : x).get_part(),
                                                    long_side_, pair),
                          short_rows = get_pair_rows((has_long_output_ ? x : g).get_part(),
                                                     short_side_, pair);
      const MatrixView<T> none{}, dx = args.dx.data ? dx_partials : none;
      const MatrixView<T> scaled_rows = scale_long_rows(context, long_rows);
      scale_rows(short_rows, context.short_scales, context.short_rows, short_side_.length);
      const bool sums_dlong = dlong && !folds_long_scales_;
      if (sums_dlong || (dx.data && !has_long_output_))
        multiply_short_to_long(context, has_long_output_ ? none : dx,
                               sums_dlong ? long_rows : none);
      if (sums_dlong) store_gradient<false>(context.gradient, dlong, pair, long_side_.length);
      if (dshort || (dx.data && has_long_output_)) {
        multiply_long_to_short(context, scaled_rows, has_long_output_ ? dx : none, short_rows);
        store_gradient<false>(context.gradient, dshort, pair, short_side_.length);
      }
      if (!gradients.k && !(folds_long_scales_ && dlong)) return;
      compute_lag_gradient(context, scaled_rows);
      has_long_output_ ? store_lag_gradient<false>(context, gradients)
                       : store_lag_gradient<true>(context, gradients);
    });
    this->store_dx_and_dbias(args, partials, g, parameter_dtype_);
  }

 private:
  // One pair's parameters and workspace. The parameters are followed by zeros, and each of
  // `long_rows` has at least S - 1 zeros on both sides.
  struct PairContext {
    Index pair;
    T *lags, *long_scales, *short_scales, *gradient;
    MatrixView<T> long_rows, short_rows;  // times their scales
    MatrixView<double> dot_totals;
  };

  static void* get_scale(const LagParameters& parameters, const MapLayout& side) {
    return side.is_output ? parameters.alpha : parameters.beta;
  }

  MatrixView<T> get_pair_rows(T* maps, const MapLayout& side, Index pair) const {
    return {maps + this->get_offset(side, this->get_map_index(side, pair), 0),
            get_padded_stride<T>(side.length)};
  }

  void prefault_gradient(void* gradient, Index length) const {
    prefault_pages(gradient, pair_count_ * length * get_element_bytes(parameter_dtype_),
                   thread_count_);
  }

  // Calls f(context, the partial sums of the pair's map of `side`).
  template <class F>
  void for_each_pair(const Buffer<T>& partials, const MapLayout& side, F f) const {
    parallel_for(slice_count_, thread_count_, [&](Index slice, int) {
      const MatrixView<T> long_arrays{scratch_.get_part(slice), padded_stride_},
          short_arrays{long_arrays.get_pointer(3 + row_count_, 0), short_stride_};
      for (Index i = 0; i < 3 + row_count_; i++) {
        fill_zeros(long_arrays.get_pointer(i, 0), short_stride_);
        const Index padding_start = (vector_count_ - 1) * W;
        fill_zeros(long_arrays.get_pointer(i, padding_start), padded_stride_ - padding_start);
      }
      fill_zeros(short_arrays.data, short_stride_);
      PairContext context{
          this->get_first_group(slice),     long_arrays.get_pointer(0, 0),
          long_arrays.get_pointer(1, 0),    short_arrays.data,
          long_arrays.get_pointer(2, 0),    long_arrays.get_submatrix(3, short_stride_),
          short_arrays.get_submatrix(1, 0), {dot_totals_.get_part(slice), short_side_.length}};
      void *const long_scales = get_scale(parameters_, long_side_), *const short_scales = get_scale(
                                                                        parameters_, short_side_);
      if (!long_scales || folds_long_scales_)
        std::fill_n(context.long_scales, long_side_.length, T(1));
      if (!short_scales) std::fill_n(context.short_scales, short_side_.length, T(1));
      T* slice_partials = this->clear_partials(partials, side, slice);
      for (const Index end = this->get_first_group(slice + 1); context.pair < end; context.pair++) {
        const Index pair = context.pair;
        has_long_output_ ? load_long_parameters<false>(context)
                         : load_long_parameters<true>(context);
        load_parameter<false>(short_scales, pair, short_side_.length, context.short_scales);
        f(context, get_pair_rows(slice_partials, side, pair));
      }
    });
  }

  // Both access indices [i, i + W) of `count` elements, which count from the end if Reverse.
  template <bool Reverse, class Element>
  static LK_INLINE V load_elements(const Element* source, Index count, Index i) {
    return Reverse ? reverse_lanes(load_vector(source + count - W - i)) : load_vector(source + i);
  }

  template <bool Reverse, class Element>
  static LK_INLINE void store_elements(Element* destination, Index count, Index i, V values) {
    store_vector(destination + (Reverse ? count - W - i : i),
                 Reverse ? reverse_lanes(values) : values);
  }

  // Calls f(i) for vectors that cover `count` >= W elements. The last two may overlap.
  template <class F>
  static LK_INLINE void for_each_vector_start(Index count, F f) {
    for (Index i = 0; i < count - W; i += W) f(i);
    f(count - W);
  }

  // Converts `count` elements, and writes no others.
  template <bool Reverse, class Source, class Destination>
  static LK_INLINE void copy_elements(const Source* source, Index count, Destination* destination) {
    if (count < W) {
      return scatter_lanes(
          destination, 1, count,
          gather_lanes(source + (Reverse ? count - 1 : 0), Reverse ? -1 : 1, count));
    }
    for_each_vector_start(count, [=](Index i) LK_LAMBDA {
      store_vector(destination + i, load_elements<Reverse>(source, count, i));
    });
  }

  template <bool Reverse>
  void load_long_parameters(const PairContext& context) const {
    void* const scales = get_scale(parameters_, long_side_);
    const Index length = long_side_.length, offset = context.pair * length;
    if (!folds_long_scales_) {
      load_parameter<Reverse>(parameters_.k, context.pair, plan_.get_lag_count(), context.lags);
      return load_parameter<false>(scales, context.pair, length, context.long_scales);
    }
    dispatch_dtype<T>(parameter_dtype_, parameters_.k, [=, lags = context.lags](auto* k) LK_LAMBDA {
      for_each_vector_start(length, [=](Index i) LK_LAMBDA {
        store_vector(lags + i, load_elements<Reverse>(k + offset, length, i) *
                                   load_vector(static_cast<decltype(k)>(scales) + offset + i));
      });
    });
  }

  // Stores the gradients of the parameters that `context.lags` was computed from.
  template <bool Reverse>
  void store_lag_gradient(const PairContext& context, const LagParameters& gradients) const {
    if (!folds_long_scales_)
      return store_gradient<Reverse>(context.gradient, gradients.k, context.pair,
                                     plan_.get_lag_count());
    const Index length = long_side_.length, offset = context.pair * length;
    dispatch_dtype<T>(parameter_dtype_, parameters_.k, [&](auto* k) LK_LAMBDA {
      using Pointer = decltype(k);
      const Pointer scales = static_cast<Pointer>(get_scale(parameters_, long_side_)),
                    dk = static_cast<Pointer>(gradients.k),
                    dscales = static_cast<Pointer>(get_scale(gradients, long_side_));
      for_each_vector_start(length, [=, dlags = context.gradient](Index i) LK_LAMBDA {
        const V gradient = load_vector(dlags + i);
        if (dk)
          store_elements<Reverse>(dk + offset, length, i,
                                  gradient * load_vector(scales + offset + i));
        if (dscales)
          store_vector(dscales + offset + i,
                       gradient * load_elements<Reverse>(k + offset, length, i));
      });
    });
  }

  // Both do nothing for a null `parameter` or `gradient`.
  template <bool Reverse>
  void load_parameter(void* parameter, Index pair, Index length, T* destination) const {
    if (!parameter) return;
    dispatch_dtype<T>(parameter_dtype_, parameter, [=](auto* data) LK_LAMBDA {
      copy_elements<Reverse>(data + pair * length, length, destination);
    });
  }

  template <bool Reverse>
  void store_gradient(const T* source, void* gradient, Index pair, Index length) const {
    if (!gradient) return;
    dispatch_dtype<T>(parameter_dtype_, gradient, [=](auto* data) LK_LAMBDA {
      copy_elements<Reverse>(source, length, data + pair * length);
    });
  }

  void scale_rows(MatrixView<T> rows, const T* scales, MatrixView<T> destination,
                  Index length) const {
    for (Index row = 0; row < row_count_; row++) {
      const T* values = rows.get_pointer(row, 0);
      T* products = destination.get_pointer(row, 0);
      for (Index j = 0; j < length; j += W)
        store_vector(products + j, load_vector(values + j) * load_vector(scales + j));
    }
  }

  MatrixView<T> scale_long_rows(const PairContext& context, MatrixView<T> rows) const {
    if (folds_long_scales_) return rows;
    scale_rows(rows, context.long_scales, context.long_rows, long_side_.length);
    return context.long_rows;
  }

  // Calls consume(j, sums) for each vector of j, where sums[r] is the sum over s of
  // taps[r, s] * signal[j + Step * s].
  template <int Height, int Step, class Consume>
  __attribute__((noinline)) static void correlate_rows(MatrixView<T> taps, Index tap_count,
                                                       const T* signal, Index vector_count,
                                                       Consume consume) {
    Index j = 0;
    const auto correlate_blocks = [&](auto width) LK_LAMBDA {
      constexpr int kWidth = width();
      for (; j + kWidth * W <= vector_count * W; j += kWidth * W) {
        V sums[kWidth][Height] = {};
        for (Index s = 0; s < tap_count; s++) {
          LK_UNROLL for (int i = 0; i < kWidth; i++) {
            const V values = load_vector(signal + j + i * W + Step * s);
            LK_UNROLL for (int r = 0; r < Height; r++) sums[i][r] +=
                values * taps.data[r * taps.row_stride + s];
          }
        }
        LK_UNROLL for (int i = 0; i < kWidth; i++) consume(j + i * W, sums[i]);
      }
    };
    correlate_blocks(Constant<8 / Height>{});
    if constexpr (Height == 1) correlate_blocks(Constant<3>{});
    correlate_blocks(Constant<1>{});
  }

  // Multiplies `context.short_rows` by the Toeplitz matrix. Adds the products times their scales to
  // `results`, and stores the sum of their products with the rows of `operand` to
  // `context.gradient`. Either may be null.
  void multiply_short_to_long(const PairContext& context, MatrixView<T> results,
                              MatrixView<T> operand) const {
    for_each_unrolled_chunk<4>(0, row_count_, [&](auto height, Index row) LK_LAMBDA {
      constexpr int kHeight = height();
      correlate_rows<kHeight, -1>(context.short_rows.get_submatrix(row, 0), short_side_.length,
                                  context.lags + short_side_.length - 1, vector_count_,
                                  [=, scales = context.long_scales, gradient = context.gradient](
                                      Index j, const V* sums) LK_LAMBDA {
                                    if (results.data) {
                                      const V scale = load_vector(scales + j);
                                      LK_UNROLL for (int r = 0; r < kHeight; r++) {
                                        T* result = results.get_pointer(row + r, 0) + j;
                                        store_vector(result, load_vector(result) + sums[r] * scale);
                                      }
                                    }
                                    if (!operand.data) return;
                                    V total = row ? load_vector(gradient + j) : V{};
                                    LK_UNROLL for (int r = 0; r < kHeight; r++) total +=
                                        sums[r] * load_vector(operand.get_pointer(row + r, 0) + j);
                                    store_vector(gradient + j, total);
                                  });
    });
  }

  // The same for the scaled `long_rows`.
  void multiply_long_to_short(const PairContext& context, MatrixView<T> long_rows,
                              MatrixView<T> results, MatrixView<T> operand) const {
    const Index length = short_side_.length;
    fill_zeros(context.dot_totals.data, row_count_ * length);
    add_dot_products<T>(
        {long_rows, {context.lags + length - 1, -1}, context.dot_totals, vector_count_}, row_count_,
        length);
    for (Index row = 0; row < row_count_; row++) {
      for (Index s = 0; s < length; s++) {
        const T product = T(*context.dot_totals.get_pointer(row, s));
        if (results.data) *results.get_pointer(row, s) += product * context.short_scales[s];
        if (operand.data)
          context.gradient[s] =
              (row ? context.gradient[s] : 0) + product * *operand.get_pointer(row, s);
      }
    }
  }

  // Stores the gradient of `context.lags` to `context.gradient`.
  void compute_lag_gradient(const PairContext& context, MatrixView<T> long_rows) const {
    for (Index row = 0; row < row_count_; row++) {
      correlate_rows<1, 1>(
          context.short_rows.get_submatrix(row, 0), short_side_.length,
          long_rows.get_pointer(row, 1 - short_side_.length), ceil_div(plan_.get_lag_count(), W),
          [row, gradient = context.gradient](Index j, const V* sums) LK_LAMBDA {
            store_vector(gradient + j, row ? load_vector(gradient + j) + sums[0] : sums[0]);
          });
    }
  }

  const bool has_long_output_;
  const MapLayout long_side_, short_side_;
  const Dtype parameter_dtype_;
  const bool folds_long_scales_;
  const Index vector_count_;  // of the long side
  const Index short_stride_, padded_stride_;
  const Buffer<T> scratch_;
  const Buffer<double> dot_totals_;
};

}  // namespace lk::LK_ISA
