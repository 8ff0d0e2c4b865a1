// The butterflies of each kind of pass of the right-angle FFT (see plan.h), for CPU and GPU.
// passes.h orders them for a CPU's caches, and block.h distributes them over a thread block.
#pragma once

#include "fft/butterfly.h"

namespace lk {

// Calls f(Constant<radix>).
template <int... R, class F>
LK_HOST_DEVICE void dispatch_radix(std::integer_sequence<int, R...>, int radix, F f) {
  ((radix == R ? f(Constant<R>{}) : void()), ...);
}

// The inputs are the real values produce(r, imaginary).
template <class T, int R, bool HasUpperHalf, class V, class Stride, class W, class Produce>
LK_HOST_DEVICE void run_first_pass_butterfly(Complex<V>* x, Stride stride, const Complex<W>* w,
                                             Produce produce) {
  Complex<V> a[R];
  LK_UNROLL for (int r = 0; r < R; r++) {
    if (HasUpperHalf) {
      a[r] = {produce(r, 0), produce(r, 1)};
    } else {
      // Adding -0 is an identity, so the compiler removes those additions.
      const V value = produce(r, 0);
      a[r] = r ? Complex<V>{value * w[r].re, value * w[r].im} : Complex<V>{value, -V{}};
    }
  }
  HasUpperHalf ? apply_butterfly<T, false>(a, w) : compute_dft<T, false>(a);
  LK_UNROLL for (int r = 0; r < R; r++) x[r * stride] = a[r];
}

// Calls consume(r, imaginary, value) for each real output.
template <class T, int R, bool HasUpperHalf, class V, class Stride, class W, class Consume>
LK_HOST_DEVICE void run_last_pass_butterfly(const Complex<V>* x, Stride stride, const Complex<W>* w,
                                            Consume consume) {
  Complex<V> a[R];
  LK_UNROLL for (int r = 0; r < R; r++) a[r] = x[r * stride];
  apply_butterfly<T, true>(a, w);
  LK_UNROLL for (int r = 0; r < R; r++) {
    consume(r, 0, a[r].re);
    if (HasUpperHalf) consume(r, 1, a[r].im);
  }
}

// In place.
template <class T, int R, bool Inverse, class V, class Stride, class W>
LK_HOST_DEVICE void run_inner_butterfly(Complex<V>* x, Stride stride, const Complex<W>* w) {
  Complex<V> a[R];
  LK_UNROLL for (int r = 0; r < R; r++) a[r] = x[r * stride];
  apply_butterfly<T, Inverse>(a, w);
  LK_UNROLL for (int r = 0; r < R; r++) x[r * stride] = a[r];
}

// Transforms the leaf `x` into `bins`, calls on_bins(), multiplies by `spectrum` and transforms
// back into `x`. If Transposed it uses the conjugate spectrum, which transposes the Toeplitz
// matrix.
template <bool Transposed, class T, class V, class S, int R, class OnBins>
LK_HOST_DEVICE void filter_leaf(Complex<V>* x, const Complex<T>* w, const Complex<S>* spectrum,
                                Complex<V> (&bins)[R], OnBins on_bins) {
  LK_UNROLL for (int r = 0; r < R; r++) bins[r] = x[r];
  apply_butterfly<T, false>(bins, w);
  on_bins();
  Complex<V> product[R];
  LK_UNROLL for (int r = 0; r < R; r++) product[r] =
      multiply_by_twiddle<Transposed>(bins[r], spectrum[r]);
  apply_butterfly<T, true>(product, w);
  LK_UNROLL for (int r = 0; r < R; r++) x[r] = product[r];
}

}  // namespace lk
