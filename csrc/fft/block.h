// The passes of the right-angle FFT (see plan.h) for a thread block, in shared memory.
//
// The outer radix is 8, so the other passes work on 8 independent parts. Eight consecutive threads
// take the same butterfly of each part, and the pitch between parts is odd. Shared memory serves
// 16-byte points to 8 threads at a time, so no pass has a bank conflict for any radix.
#pragma once

#include "cuda/thread_block.h"
#include "fft/steps.h"
#include "fft/twiddles.h"

namespace lk {

// As `for_each_index` over the thread block, for few iterations of a long body.
template <class F>
LK_HOST_DEVICE void for_each_index_no_unroll(int count, F f) {
  LK_NO_UNROLL for (int i = threadIdx.x; i < count; i += blockDim.x) f(i);
}

// Radices are those of the passes after the outer one. The last is the leaf's.
template <class T, int... Radices>
struct BlockFft {
  using Bin = Complex<T>;
  static constexpr int kOuterRadix = 8, kLeafLevel = sizeof...(Radices),
                       kSize = (kOuterRadix * ... * Radices);
  static constexpr int kStride = kSize / kOuterRadix, kPitch = kStride | 1,
                       kPoints = kOuterRadix * kPitch;

  struct Pass {
    int radix, stride, block_count;
    int twiddle_offset;  // of its table [radix, blocks], so that a warp's loads coalesce
  };

  static constexpr Pass get_pass(int level) {
    constexpr int radices[] = {kOuterRadix, Radices...};
    Pass pass{kOuterRadix, kStride, 1, 0};
    for (int i = 1; i <= level; i++) {
      const int block_count = pass.block_count * pass.radix;
      pass = {radices[i], pass.stride / radices[i], block_count,
              i > 1 ? pass.twiddle_offset + block_count : 0};
    }
    return pass;
  }

  Bin* table;  // fewer than 2 * kSize entries

  // The table is computed on the device, as a copy from the host could not be captured in a graph.
  template <int Level = 1>
  LK_HOST_DEVICE void fill_table() const {
    constexpr Pass pass = get_pass(Level);
    for_each_index_no_unroll(pass.radix * pass.block_count, [&](int i) {
      const int t = i % pass.block_count;
      const int start = t % kOuterRadix * kStride + t / kOuterRadix * pass.radix * pass.stride;
      table[pass.twiddle_offset + i] =
          compute_twiddle<T>(get_angle<Level>(start), i / pass.block_count, pass.radix);
    });
    if constexpr (Level < kLeafLevel) fill_table<Level + 1>();
  }

  // The first forward pass. load_values(first, values) loads the row's values at first + r *
  // kStride. Unless `has_upper_half`, the row has at most kSize values.
  template <class V, class Load>
  static LK_HOST_DEVICE void run_first_pass(bool has_upper_half, Complex<V>* x, Load load_values) {
    for_each_index_no_unroll(kStride, [&](int j) {
      V real[kOuterRadix], imaginary[kOuterRadix] = {};
      LK_NO_UNROLL for (int first = has_upper_half ? j + kSize : j;; first = j) {
        load_values(first, real);
        if (first == j) break;
        LK_UNROLL for (int r = 0; r < kOuterRadix; r++) imaginary[r] = real[r];
      }
      const auto get_value = [&](int r, int part) { return part ? imaginary[r] : real[r]; };
      const OuterTwiddles outer;
      has_upper_half
          ? run_first_pass_butterfly<T, kOuterRadix, true>(x + j, kPitch, outer.values, get_value)
          : run_first_pass_butterfly<T, kOuterRadix, false>(x + j, kPitch, outer.values, get_value);
    });
  }

  // The last inverse pass, which calls store_values(first, values). Each thread accesses the same
  // points as in the first pass, so no barrier is needed before the next first pass.
  template <class V, class Store>
  static LK_HOST_DEVICE void run_last_pass(bool has_upper_half, const Complex<V>* x,
                                           Store store_values) {
    for_each_index_no_unroll(kStride, [&](int j) {
      V values[2][kOuterRadix];
      const OuterTwiddles outer;
      run_last_pass_butterfly<T, kOuterRadix, true>(
          x + j, kPitch, outer.values,
          [&](int r, int imaginary, V v) { values[imaginary][r] = v; });
      LK_NO_UNROLL for (int first = j;; first += kSize) {
        store_values(first, values[0]);
        if (!has_upper_half || first != j) break;
        LK_UNROLL for (int r = 0; r < kOuterRadix; r++) values[0][r] = values[1][r];
      }
    });
  }

  // The arrays a in [first, end), at offsets a * kPoints, which each pass transforms together.
  struct ArrayRange {
    int first, end;
  };

  // The indices of a leaf's bins in a spectrum, which has the layout of the leaf twiddles.
  struct BinIndices {
    int first, stride;

    LK_HOST_DEVICE int operator[](int r) const { return first + r * stride; }

    template <int R>
    LK_HOST_DEVICE void load_bins(const Bin* source, Bin (&bins)[R]) const {
      LK_UNROLL for (int r = 0; r < R; r++) bins[r] = assume_aligned(source + (*this)[r]);
    }
  };

  // Runs the inner passes of the `forward` arrays, then f(radix, points, twiddles, bins) for each
  // leaf, then the inner passes of the `inverse` arrays. Includes all barriers.
  template <int Level = 1, class V, class Leaf>
  LK_HOST_DEVICE void run_inner_passes(Complex<V>* x, ArrayRange forward, ArrayRange inverse,
                                       Leaf f) const {
    constexpr Pass pass = get_pass(Level);
    __syncthreads();
    if constexpr (Level < kLeafLevel) {
      run_pass<Level, false>(x, forward);
      run_inner_passes<Level + 1>(x, forward, inverse, f);
      run_pass<Level, true>(x, inverse);
    } else {
      for_each_index_no_unroll(pass.block_count, [&](int t) {
        const BinIndices bins{t, pass.block_count};
        Bin w[pass.radix];
        bins.load_bins(table + pass.twiddle_offset, w);
        f(Constant<pass.radix>{}, x + (t % kOuterRadix * kPitch + t / kOuterRadix * pass.radix), w,
          bins);
      });
    }
    __syncthreads();
  }

  // The alignment of Complex<T> alone would split each load into two.
  template <class C>
  static LK_HOST_DEVICE C& assume_aligned(C* address) {
    return *static_cast<C*>(__builtin_assume_aligned(address, sizeof(C)));
  }

 private:
  template <int Level>
  static LK_HOST_DEVICE double get_angle(unsigned start) {
    if constexpr (Level == 0) {
      return kRootAngle;
    } else {
      constexpr Pass parent = get_pass(Level - 1);
      return get_child_angle(get_angle<Level - 1>(start), parent, start);
    }
  }

  // exp(i pi r / 16).
  struct OuterTwiddles {
    static constexpr T c1 = 0.98078528040323044913, s1 = 0.19509032201612826785,
                       c2 = 0.92387953251128675613, s2 = 0.38268343236508977173,
                       c3 = 0.83146961230254523708, s3 = 0.55557023301960222474,
                       c4 = 0.70710678118654752440;
    Bin values[kOuterRadix] = {{1, 0},   {c1, s1}, {c2, s2}, {c3, s3},
                               {c4, c4}, {s3, c3}, {s2, c2}, {s1, c1}};
  };

  template <int Level, bool Inverse, class V>
  LK_HOST_DEVICE void run_pass(Complex<V>* x, ArrayRange arrays) const {
    constexpr Pass pass = get_pass(Level);
    for_each_index_no_unroll(kSize / pass.radix, [&](unsigned t) {
      const int part = t % kOuterRadix, q = t / kOuterRadix,
                block = t / (kOuterRadix * pass.stride);
      Bin w[pass.radix];
      BinIndices{block * kOuterRadix + part, pass.block_count}.load_bins(
          table + pass.twiddle_offset, w);
      const int start = part * kPitch + q + block * (pass.radix - 1) * pass.stride;
      LK_NO_UNROLL for (int a = arrays.first; a < arrays.end; a++) {
        run_inner_butterfly<T, pass.radix, Inverse>(x + (a * kPoints + start), pass.stride, w);
      }
    });
  }
};

}  // namespace lk
