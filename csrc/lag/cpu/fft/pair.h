// The FFT product for one pair of maps. The Toeplitz matrix is a submatrix of a skew-circulant one.
//
// Beta is fused into the first pass, the spectrum into the leaves, and alpha and the sum over maps
// into the last pass. So a tile is read once, updated once, and stays in the cache in between.
#pragma once

#include "cpu/memory.h"
#include "cpu/tile.h"
#include "fft/passes.h"
#include "lag/plan.h"

namespace lk::LK_ISA {

// A pair's parameters in tile order, with zeros for padding. P is a scalar if all lanes share the
// pair, and a vector if each has its own.
template <class P>
struct PairTable {
  const P *kernel, *beta, *alpha;
};

// A pair's gradient accumulators, not yet summed across lanes.
template <class T, class P = T>
struct PairSums {
  Vec<T>*x, *kernel, *beta, *alpha;
  P input_gain;                                     // undoes the pair's FftFactors
  bool needs_input_gradient, needs_alpha_gradient;  // the input gradients are dx and dbeta
};

template <class T>
class PairFft {
 public:
  using V = Vec<T>;

  explicit PairFft(const LagPlan& plan)
      : plan_(plan),
        fft_(plan.fft),
        size_(plan.fft.size),
        input_has_upper_half_(plan.input_layout.size > size_),
        output_has_upper_half_(plan.output_layout.size > size_) {}

  Index get_scratch_size() const { return 4 * size_; }

  // Transforms the rows of `k`, each times its lane of `factors`, into spectra at the start of
  // `workspace`.
  void compute_spectra(const TensorRows& k, V factors, V* workspace) const {
    Point* points = reinterpret_cast<Point*>(workspace);
    V* lags = workspace + 2 * size_;
    fill_zeros(lags, 2 * size_);
    load_columns<T>(
        k, [=, slots = plan_.kernel_layout.slots.data(), get_weight = create_lag_weights()](
               Index p, V v) { lags[slots[p]] = v * factors * get_weight(p); });
    fft_.run_first_pass(true, points, [=](Index i) { return lags[i]; });
    PrefetchQueue no_prefetch;
    fft_.run_inner_passes({points}, {}, no_prefetch, create_transform_leaf<false>(points));
  }

  // The adjoint of `compute_spectra`, for the gradient of k.
  void invert_spectra(const TensorRows& k, V* workspace) const {
    Point* points = reinterpret_cast<Point*>(workspace);
    V* lags = workspace + 2 * size_;
    PrefetchQueue no_prefetch;
    fft_.run_inner_passes({}, {points}, no_prefetch, create_transform_leaf<true>(points));
    fft_.run_last_pass(true, points, [=](Index i, V v) { lags[i] = v; });
    store_columns<T>(
        k, [=, slots = plan_.kernel_layout.slots.data(),
            get_weight = create_lag_weights()](Index p) { return lags[slots[p]] * get_weight(p); });
  }

  // y = bias + alpha T (beta x), or with no bias, y += alpha T (beta x).
  template <class P>
  void run_forward(const PairTable<P>& pair, const V* x, const T* bias, V* y, V* workspace,
                   PrefetchQueue& prefetcher) const {
    Point* u = reinterpret_cast<Point*>(workspace);
    const auto* spectrum = reinterpret_cast<const Complex<P>*>(pair.kernel);
    fft_.run_first_pass(input_has_upper_half_, u, ScaledLoader<P>{x, pair.beta});
    fft_.run_inner_passes({u}, {u}, prefetcher, [=](auto radix, Index p, const Bin* w) LK_LAMBDA {
      Point a[radix()];
      filter_leaf<false>(u + p, w, spectrum + p, a, [] {});
    });
    const P* alpha = pair.alpha;
    if constexpr (std::is_same_v<P, T>) {
      if (bias) {
        return fft_.run_last_pass(output_has_upper_half_, u,
                                  [=](Index h, V v) { y[h] = v * alpha[h] + bias[h]; });
      }
    }
    fft_.run_last_pass(output_has_upper_half_, u, [=](Index h, V v) { y[h] += v * alpha[h]; });
  }

  // u = T (beta x) gives alpha's gradient, and v = T' (alpha g) gives those of beta and x. The
  // kernel's is the product of their two spectra, which stays in the frequency domain.
  template <class P>
  void run_backward(const PairTable<P>& pair, const V* x, const V* g, const PairSums<T, P>& sums,
                    V* workspace, PrefetchQueue& prefetcher) const {
    Point *u = reinterpret_cast<Point*>(workspace), *v = u + size_;
    Point* dk = reinterpret_cast<Point*>(sums.kernel);
    const auto* spectrum = reinterpret_cast<const Complex<P>*>(pair.kernel);
    fft_.run_first_pass(input_has_upper_half_, u, ScaledLoader<P>{x, pair.beta});
    fft_.run_first_pass(output_has_upper_half_, v, ScaledLoader<P>{g, pair.alpha});
    fft_.run_inner_passes(
        {u, v}, {sums.needs_alpha_gradient ? u : nullptr, sums.needs_input_gradient ? v : nullptr},
        prefetcher, [=](auto radix, Index p, const Bin* w) LK_LAMBDA {
          constexpr int R = radix();
          Point a[R], b[R];
          filter_leaf<false>(u + p, w, spectrum + p, a, [] {});
          filter_leaf<true>(v + p, w, spectrum + p, b, [&]() LK_LAMBDA {
            LK_UNROLL for (int r = 0; r < R; r++) {
              Point& sum = dk[p + r];
              sum = {sum.re + b[r].re * a[r].re + b[r].im * a[r].im,
                     sum.im + b[r].im * a[r].re - b[r].re * a[r].im};
            }
          });
        });
    if (sums.needs_alpha_gradient) {
      fft_.run_last_pass(output_has_upper_half_, u,
                         [g, sum = sums.alpha](Index h, V value) { sum[h] += g[h] * value; });
    }
    if (sums.needs_input_gradient) {
      fft_.run_last_pass(input_has_upper_half_, v,
                         [x, beta = pair.beta, dx = sums.x, sum = sums.beta,
                          gain = sums.input_gain](Index l, V value) {
                           sum[l] += x[l] * value;
                           dx[l] += value * beta[l] * gain;
                         });
    }
  }

 private:
  using Point = Complex<V>;
  using Bin = Complex<T>;

  template <class P>
  struct ScaledLoader {
    const V* values;
    const P* scales;
    LK_INLINE V operator()(Index i) const { return values[i] * scales[i]; }
  };

  // The transforms are unscaled, and a lag that wraps around changes sign because z^2N = -1.
  auto create_lag_weights() const {
    return [scale = T(1) / T(size_), wrapped_count = plan_.lookback - 1](Index p) {
      return p < wrapped_count ? -scale : scale;
    };
  }

  template <bool Inverse>
  static auto create_transform_leaf(Point* points) {
    return [=](auto radix, Index p, const Bin* w)
               LK_LAMBDA { run_inner_butterfly<T, radix(), Inverse>(points + p, 1, w); };
  }

  const LagPlan& plan_;
  TileFft<T> fft_;
  Index size_;
  bool input_has_upper_half_, output_has_upper_half_;
};

}  // namespace lk::LK_ISA
