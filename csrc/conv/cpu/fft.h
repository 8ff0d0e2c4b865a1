// A causal convolution by the lag op's FFT. Each lane holds one series and that series' own
// spectrum, so a batch of 1 fills the lanes.
#pragma once

#include "conv/cpu/task.h"
#include "fft/passes.h"
#include "lag/scaling.h"

namespace lk::LK_ISA {

template <class T>
class FftConv {
  using V = Vec<T>;
  using Point = Complex<V>;

 public:
  // In vectors.
  static Index get_scratch_size(const ConvPlan& plan, bool is_backward) {
    return (is_backward ? 10 : 6) * plan.fft.size;
  }

  FftConv(const ConvTask<T>& task, V* scratch)
      : task_(task),
        fft_(task.plan.fft),
        size_(task.plan.fft.size),
        input_scale_(get_power_of_two(-get_exponent(2.0 * size_) - 1)),
        spectrum_(reinterpret_cast<Point*>(scratch)),
        points_(spectrum_ + size_),
        values_(scratch + 4 * size_) {}

  // Returns false if the FFT could miss the error bound for one of the filters. See lag/scaling.h:
  // tap s occurs length - s times in the Toeplitz matrix.
  bool transform_filters() {
    const Index length = task_.plan.length;
    V squares{}, matrix_squares{}, magnitudes{};
    const bool has_upper_half =
        load_values(task_.get_filter_rows(task_.k), [&](Index s, V tap) LK_LAMBDA {
          squares += tap * tap, matrix_squares += tap * tap * T(length - s);
          magnitudes += tap > 0 ? tap : -tap;
        });
    V scale;
    for (int lane = 0; lane < kLanes<T>; lane++) {
      const double norm = squares[lane], limit = kMaxAmplification<T>;
      const bool is_accurate =
          norm > 1e-30 && norm < 1e24 && norm * length <= 2 * limit * limit * matrix_squares[lane];
      if (!is_accurate && magnitudes[lane] != 0) return false;
      // With a norm below 1, no intermediate value exceeds the row's largest.
      const double bound = is_accurate ? get_power_of_two(get_exponent(norm) / 2 + 1) : 1;
      scale[lane] = 1 / (bound * size_), output_scale_[lane] = bound / input_scale_;
    }
    run_first_pass(has_upper_half, spectrum_, scale);
    run_unfiltered_passes<false>(spectrum_);
    return true;
  }

  // Overlap-save: a block reads the tap_count - 1 steps before it too.
  void run_forward() const {
    const V bias = task_.bias ? gather_lanes(task_.bias, 1, task_.series_count) : V{};
    task_.for_each_block([&](Index row, Index start, Index end) {
      const Index first = std::max<Index>(start - task_.plan.tap_count + 1, 0);
      const bool has_upper_half = load_values(task_.get_rows(task_.args.x, row, first, end));
      run_first_pass(has_upper_half, points_, broadcast_scalar(input_scale_));
      PrefetchQueue no_prefetch;
      fft_.run_inner_passes({points_}, {points_}, no_prefetch,
                            [points = points_, spectrum = spectrum_](auto radix, Index p, auto* w)
                                LK_LAMBDA {
                                  Point bins[radix()];
                                  filter_leaf<false>(points + p, w, spectrum + p, bins, [] {});
                                });
      store_values(points_, task_.get_rows(task_.args.result, row, start, end), start - first,
                   output_scale_, bias);
    });
  }

  // A block of x meets the gradient up to tap_count - 1 steps after it. dk is summed as a spectrum.
  void run_backward() const {
    const ConvPlan& plan = task_.plan;
    Point *x = points_ + 2 * size_, *dk = x + size_, *grad = points_;
    const bool needs_dx = task_.args.result.data, needs_dk = task_.dk;
    fill_zeros(x, 2 * size_);
    V dbias{};
    task_.for_each_block([&](Index row, Index start, Index end) {
      const Index last = std::min(end + plan.tap_count - 1, plan.length);
      V partial_sum{}, sum{};  // two levels bound the rounding error of a long block
      const auto add_to_sum = [&, count = end - start](Index t, V value) LK_LAMBDA {
        if (t < count) partial_sum += value;
        if (t % 128 == 0) sum += std::exchange(partial_sum, V{});
      };
      const TensorRows grad_rows = task_.get_rows(task_.args.grad, row, start, last);
      run_first_pass(load_values(grad_rows, add_to_sum), grad, broadcast_scalar(input_scale_));
      dbias += sum + partial_sum;
      if (needs_dk) {
        const TensorRows x_rows = task_.get_rows(task_.args.x, row, start, end);
        run_first_pass(load_values(x_rows), x, broadcast_scalar(input_scale_));
      }
      PrefetchQueue no_prefetch;
      fft_.run_inner_passes(
          {grad, needs_dk ? x : nullptr}, {needs_dx ? grad : nullptr}, no_prefetch,
          [=, spectrum = spectrum_](auto radix, Index p, auto* w) LK_LAMBDA {
            constexpr int R = radix();
            Point x_bins[R], bins[R];
            LK_UNROLL for (int r = 0; r < R; r++) x_bins[r] = x[p + r];
            apply_butterfly<T, false>(x_bins, w);
            filter_leaf<true>(grad + p, w, spectrum + p, bins, [&]() LK_LAMBDA {
              LK_UNROLL for (int r = 0; r < R; r++) {
                dk[p + r] = dk[p + r] + multiply_by_twiddle<true>(bins[r], x_bins[r]);
              }
            });
          });
      if (needs_dx) {
        store_values(grad, task_.get_rows(task_.args.result, row, start, end), 0, output_scale_);
      }
    });
    if (task_.dbias) scatter_lanes(task_.dbias, 1, task_.series_count, dbias);
    if (!needs_dk) return;
    run_unfiltered_passes<true>(dk);
    const V scale = broadcast_scalar(1 / (input_scale_ * input_scale_ * size_));
    store_values(dk, task_.get_filter_rows(task_.dk), 0, scale);
  }

 private:
  struct Ignore {
    void operator()(Index, V) const {}
  };

  // Fills `values_` in the order of the first pass, and shows each column to visit(index, column).
  // Returns whether there are more than N columns.
  template <class Visit = Ignore>
  LK_INLINE bool load_values(const TensorRows& rows, Visit visit = {}) const {
    const bool has_upper_half = rows.length > size_;
    const int32_t* slots = task_.plan.slots[has_upper_half].data();
    V* values = values_;
    load_columns<T>(rows, [&](Index p, V column) LK_LAMBDA {
      values[slots[p]] = column;
      visit(p, column);
    });
    for (Index p = rows.length; p < size_ << has_upper_half; p++) values[slots[p]] = V{};
    return has_upper_half;
  }

  void run_first_pass(bool has_upper_half, Point* points, V scale) const {
    fft_.run_first_pass(has_upper_half, points,
                        [scale, values = values_](Index i) { return values[i] * scale; });
  }

  template <bool Inverse>
  void run_unfiltered_passes(Point* points) const {
    PrefetchQueue no_prefetch;
    fft_.run_inner_passes({Inverse ? nullptr : points}, {Inverse ? points : nullptr}, no_prefetch,
                          [=](auto radix, Index p, auto* w) LK_LAMBDA {
                            run_inner_butterfly<T, radix(), Inverse>(points + p, 1, w);
                          });
  }

  // Runs the last inverse pass, and writes its values from index `first` on.
  void store_values(const Point* points, const TensorRows& rows, Index first, V scale,
                    V offset = V{}) const {
    const bool has_upper_half = first + rows.length > size_;
    V* values = values_;
    fft_.run_last_pass(has_upper_half, points,
                       [=](Index i, V value) { values[i] = value * scale + offset; });
    const int32_t* slots = task_.plan.slots[has_upper_half].data() + first;
    store_columns<T>(rows, [=](Index p) { return values[slots[p]]; });
  }

  const ConvTask<T>& task_;
  const TileFft<T> fft_;
  const Index size_;
  const T input_scale_;
  V output_scale_{};
  Point *const spectrum_, *const points_;
  V* const values_;
};

}  // namespace lk::LK_ISA
