// Complex arithmetic and small DFTs in registers. V is a scalar, or a SIMD vector of the scalar T.
#pragma once

#include "common/types.h"

namespace lk {

// On a GPU, V is a class, and this alignment makes each point one memory access.
template <class V>
struct alignas(std::is_class_v<V> ? 2 * sizeof(V) : alignof(V)) Complex {
  V re, im;
};

template <class V>
LK_HOST_DEVICE Complex<V> operator+(Complex<V> a, Complex<V> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class V>
LK_HOST_DEVICE Complex<V> operator-(Complex<V> a, Complex<V> b) {
  return {a.re - b.re, a.im - b.im};
}

template <class V, class T>
LK_HOST_DEVICE Complex<V> operator*(Complex<V> a, T scale) {
  return {a.re * scale, a.im * scale};
}

// a * w, or a * conj(w).
template <bool Conjugate, class V, class T>
LK_HOST_DEVICE Complex<V> multiply_by_twiddle(Complex<V> a, Complex<T> w) {
  if (Conjugate) return {a.re * w.re + a.im * w.im, a.im * w.re - a.re * w.im};
  return {a.re * w.re - a.im * w.im, a.im * w.re + a.re * w.im};
}

// a times -i, or times i for the inverse.
template <bool Inverse, class V>
LK_HOST_DEVICE Complex<V> rotate_90_degrees(Complex<V> a) {
  if (Inverse) return {-a.im, a.re};
  return {a.im, -a.re};
}

// The unscaled DFT of R points, in place and in natural order.
template <class T, bool Inverse, class V, int R>
LK_HOST_DEVICE void compute_dft(Complex<V> (&x)[R]) {
  using C = Complex<V>;
  if constexpr (R == 2) {
    const C sum = x[0] + x[1];
    x[1] = x[0] - x[1];
    x[0] = sum;
  } else if constexpr (R == 3) {
    constexpr T sin60 = T(0.86602540378443864676);
    const C sum = x[1] + x[2], rotated = rotate_90_degrees<Inverse>(x[1] - x[2]) * sin60;
    const C center = x[0] - sum * T(0.5);
    x[0] = x[0] + sum;
    x[1] = center + rotated;
    x[2] = center - rotated;
  } else if constexpr (R == 4) {
    const C even_sum = x[0] + x[2], even_difference = x[0] - x[2];
    const C odd_sum = x[1] + x[3], odd_difference = rotate_90_degrees<Inverse>(x[1] - x[3]);
    x[0] = even_sum + odd_sum;
    x[2] = even_sum - odd_sum;
    x[1] = even_difference + odd_difference;
    x[3] = even_difference - odd_difference;
  } else if constexpr (R == 5) {
    // Factored so that every product is part of a fused multiply-add.
    constexpr T cos_difference = T(0.55901699437494742410);  // (cos 72 - cos 144) / 2
    constexpr T sin72 = T(0.95105651629515357212), ratio = T(0.61803398874989484820);
    const C sum1 = x[1] + x[4], difference1 = x[1] - x[4], sum2 = x[2] + x[3],
            difference2 = x[2] - x[3];
    const C sum = sum1 + sum2, difference = (sum1 - sum2) * cos_difference,
            center = x[0] - sum * T(0.25);
    x[0] = x[0] + sum;
    const C center1 = center + difference, center2 = center - difference;
    const C rotated1 = rotate_90_degrees<Inverse>(difference1 + difference2 * ratio) * sin72;
    const C rotated2 = rotate_90_degrees<Inverse>(difference1 * ratio - difference2) * sin72;
    x[1] = center1 + rotated1;
    x[4] = center1 - rotated1;
    x[2] = center2 + rotated2;
    x[3] = center2 - rotated2;
  } else if constexpr (R == 8) {
    constexpr T sqrt_half = T(0.70710678118654752440);
    C even[4] = {x[0], x[2], x[4], x[6]}, odd[4] = {x[1], x[3], x[5], x[7]};
    compute_dft<T, Inverse>(even);
    compute_dft<T, Inverse>(odd);
    odd[1] = (odd[1] + rotate_90_degrees<Inverse>(odd[1])) * sqrt_half;
    odd[2] = rotate_90_degrees<Inverse>(odd[2]);
    odd[3] = (rotate_90_degrees<Inverse>(odd[3]) - odd[3]) * sqrt_half;
    LK_UNROLL for (int q = 0; q < 4; q++) {
      x[q] = even[q] + odd[q];
      x[q + 4] = even[q] - odd[q];
    }
  } else if constexpr (R == 9) {
    constexpr Complex<T> w1{T(0.76604444311897803520), T(-0.64278760968653932632)};
    constexpr Complex<T> w2{T(0.17364817766693034885), T(-0.98480775301220805937)};
    constexpr Complex<T> w4{T(-0.93969262078590838405), T(-0.34202014332566873304)};
    C a[3] = {x[0], x[3], x[6]}, b[3] = {x[1], x[4], x[7]}, c[3] = {x[2], x[5], x[8]};
    compute_dft<T, Inverse>(a);
    compute_dft<T, Inverse>(b);
    compute_dft<T, Inverse>(c);
    LK_UNROLL for (int q = 0; q < 3; q++) {
      C y[3] = {a[q], q ? multiply_by_twiddle<Inverse>(b[q], q == 1 ? w1 : w2) : b[q],
                q ? multiply_by_twiddle<Inverse>(c[q], q == 1 ? w2 : w4) : c[q]};
      compute_dft<T, Inverse>(y);
      LK_UNROLL for (int s = 0; s < 3; s++) x[q + 3 * s] = y[s];
    }
  } else {
    // Coprime factors need no twiddles between them (Good and Thomas).
    static_assert(R == 6 || R == 10);
    constexpr int half = R / 2;
    C even[half], odd[half];
    LK_UNROLL for (int q = 0; q < half; q++) even[q] = x[2 * q], odd[q] = x[(2 * q + half) % R];
    compute_dft<T, Inverse>(even);
    compute_dft<T, Inverse>(odd);
    LK_UNROLL for (int q = 0; q < R; q++) {
      x[q] = q % 2 ? even[q % half] - odd[q % half] : even[q % half] + odd[q % half];
    }
  }
}

// Multiplies by the twiddles w[1] to w[R-1] and applies the DFT, or inverts both.
template <class T, bool Inverse, class V, int R, class W>
LK_HOST_DEVICE void apply_butterfly(Complex<V> (&x)[R], const Complex<W>* w) {
  if (Inverse) compute_dft<T, true>(x);
  LK_UNROLL for (int r = 1; r < R; r++) x[r] = multiply_by_twiddle<Inverse>(x[r], w[r]);
  if (!Inverse) compute_dft<T, false>(x);
}

}  // namespace lk
