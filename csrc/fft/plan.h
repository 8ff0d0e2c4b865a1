// The size, radices and twiddles of a right-angle FFT.
//
// A real product modulo z^2N + 1 equals a complex one modulo z^N - i, where point p is x[p] + i x[p
// + N]. So one real row of 2N values costs one complex FFT of N points, without the post-processing
// of the usual real FFT and without packing two rows into one transform.
//
// A pass of radix R splits each block, a remainder modulo z^n - c, into its R remainders modulo
// z^(n/R) - (an R-th root of c). All butterflies of a block share their twiddles, and the inverse
// passes run in reverse order, so no permutation is needed.
#pragma once

#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

#include "fft/twiddles.h"

namespace lk {

// The first (outer) pass reads the scaled rows. The last (leaf) pass is fused with the spectrum
// product and its own inverse, in registers.
using OuterRadices = std::integer_sequence<int, 4, 5, 6, 8>;
using InnerRadices = std::integer_sequence<int, 3, 4, 5, 6, 8>;
using LeafRadices = InnerRadices;

struct FftPass {
  int radix;
  Index stride;          // between the points of a butterfly
  Index twiddle_offset;  // of its [blocks, radix] table
};

struct FftPlan {
  FftPlan() = default;
  FftPlan(const std::vector<int>& radices, bool is_float64);

  template <class T>
  const Complex<T>* get_twiddles() const {
    return std::get<std::vector<Complex<T>>>(twiddle_tables).data();
  }

  // The index at which to store value p of a row, so that the outer pass reads sequentially. Unless
  // `has_upper_half`, the row has at most N values and its points are real.
  Index get_slot(Index p, bool has_upper_half) const {
    const Index point = p % size, stride = passes[0].stride;
    const Index index = point % stride * passes[0].radix + point / stride;
    return has_upper_half ? 2 * index + p / size : index;
  }

  Index size = 0;  // N
  std::vector<FftPass> passes;
  std::tuple<std::vector<Complex<float>>, std::vector<Complex<double>>> twiddle_tables;
};

struct FftChoice {
  std::vector<int> radices;
  double cycles;  // for one tile, forward and inverse
};

// The fastest CPU transform with at least `min_points` points.
FftChoice choose_cpu_fft(Index min_points);

// The radices of the fastest block.h transform whose size is in [min_points, max_points]. Throws
// std::invalid_argument if there is none.
std::vector<int> choose_block_fft(Index min_points, Index max_points);

}  // namespace lk
