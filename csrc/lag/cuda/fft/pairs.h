// The base class of the shared-memory FFT kernels, and the two kernels that process only
// parameters.
#pragma once

#include "fft/block.h"
#include "lag/cuda/arguments.h"
#include "lag/cuda/fft/rows.h"

namespace lk::gpu {

// T is the type to compute in. lagkernels/ops/lag/cuda/fft.py has the same sizes.
template <class T, int... Radices>
struct FftKernel : LagKernel {
  using Real = T;
  using V = Lanes<T>;
  using Fft = BlockFft<T, Radices...>;
  using Positions = StridedPositions<T, Fft::kStride>;
  using Values = typename Positions::Values;
  static constexpr int kSize = Fft::kSize;

  LK_HOST_DEVICE Fft get_fft() const { return {args.get_buffer<Complex<T>>(args.twiddles)}; }
  LK_HOST_DEVICE Index get_tile_count() const { return ceil_div(args.row_count, V::kCount); }
  LK_HOST_DEVICE bool input_has_upper_half() const { return args.lookback > kSize; }
  LK_HOST_DEVICE bool output_has_upper_half() const { return args.horizon > kSize; }

  // A pair's table is [spectrum, beta, alpha, FftFactors::product], scaled by its FftFactors. Its
  // gradients, summed over rows, are [spectrum, beta, alpha, bias]. Each part is padded to the
  // transform's length, so it needs no bounds checks.
  static constexpr int kBetaStart = 2 * kSize;
  LK_HOST_DEVICE int get_output_size() const { return kSize << output_has_upper_half(); }
  LK_HOST_DEVICE int get_alpha_start() const {
    return kBetaStart + (kSize << input_has_upper_half());
  }
  LK_HOST_DEVICE int get_bias_start() const { return get_alpha_start() + get_output_size(); }
  LK_HOST_DEVICE int get_sums_size() const { return get_bias_start() + get_output_size(); }
  LK_HOST_DEVICE T* get_table(Index pair) const {
    return args.get_buffer<T>(args.tables) + pair * (get_bias_start() + 4);
  }

  LK_HOST_DEVICE TileOffset get_input_offset(Index tile, Index channel, int n) const {
    return get_offset(tile, channel * args.maps_in + n, args.channel_count * args.maps_in,
                      args.lookback);
  }

  LK_HOST_DEVICE TileOffset get_output_offset(Index tile, Index channel, int m) const {
    return get_offset(tile, channel * args.maps_out + m, args.channel_count * args.maps_out,
                      args.horizon);
  }

  // Calls f(r, lag, weight) for the lags at the powers first + r * stride. Lag L-1+d belongs at
  // power d; a negative power wraps around and changes sign. The transforms are unscaled.
  template <class F>
  LK_HOST_DEVICE void for_each_lag(int first, F f) const {
    constexpr T scale = T(1) / T(kSize);
    LK_UNROLL for (int r = 0; r < Fft::kOuterRadix; r++) {
      const int power = first + r * Fft::kStride;
      const int lag = args.lookback - 1 + power - (power < args.horizon ? 0 : 2 * kSize);
      if (lag >= 0) f(r, lag, power < args.horizon ? scale : -scale);
    }
  }

 private:
  LK_HOST_DEVICE TileOffset get_offset(Index tile, Index series, Index series_count,
                                       int length) const {
    const Index row = tile * V::kCount;
    return {(row * series_count + series) * length,
            row + 1 < args.row_count ? series_count * length : 0};
  }
};

// A task writes one pair's scaling and table.
template <class Base, class Parameter>
struct FftPrepare : Base {
  using Base::args, Base::kSize;
  using T = typename Base::Real;

  LK_HOST_DEVICE void run() const {
    // Every block writes the same twiddles, which saves a launch.
    const auto fft = this->get_fft();
    fft.fill_table();
    Complex<T>* points = get_shared_memory<Complex<T>>();
    for_each_task(args.get_pair_count(), [&](Index pair) {
      const auto p = args.template get_parameters<T, Parameter>(pair);
      const PairScaling scaling =
          p.measure_scaling(ThreadBlock{}, p.compute_summary(ThreadBlock{}), 2 * kSize,
                            kMaxAmplification<T>, args.dalpha, args.dbeta);
      const FftFactors<T> factors(scaling, 2 * kSize);
      T *table = this->get_table(pair), *beta = table + Base::kBetaStart;
      T* alpha = table + this->get_alpha_start();
      if (threadIdx.x == 0) {
        args.get_scalings()[pair] = scaling;
        table[this->get_bias_start()] = factors.product;
      }
      for (int l = threadIdx.x; l < alpha - beta; l += blockDim.x) {
        beta[l] = l < args.lookback ? p.get_beta(l) * factors.beta : 0;
      }
      for (int h = threadIdx.x; h < this->get_output_size(); h += blockDim.x) {
        alpha[h] = h < args.horizon ? p.get_alpha(h) * factors.alpha : 0;
      }
      fft.run_first_pass(true, points, [&](int first, auto& values) {
        LK_UNROLL for (T& value : values) value = 0;
        this->for_each_lag(
            first, [&](int r, int lag, T weight) { values[r] = T(p.k[lag]) * factors.k * weight; });
      });
      fft.run_inner_passes(points, {0, 1}, {}, [&](auto radix, auto* x, auto* w, auto bins) {
        constexpr int R = decltype(radix)::value;
        run_inner_butterfly<T, R, false>(x, 1, w);
        LK_UNROLL for (int r = 0; r < R; r++) reinterpret_cast<Complex<T>*>(table)[bins[r]] = x[r];
      });
    });
  }
};

// A task writes one pair's gradients from their sums.
template <class Base, class Parameter>
struct FftFinish : Base {
  using Base::args, Base::kSize;
  using T = typename Base::Real;

  LK_HOST_DEVICE void run() const {
    const auto fft = this->get_fft();
    Complex<T>* points = get_shared_memory<Complex<T>>();
    for_each_task(args.get_pair_count(), [&](Index pair) {
      const T* sums = args.template get_buffer<T>(args.pair_sums) + pair * this->get_sums_size();
      const FftFactors<T> factors(args.get_scalings()[pair], 2 * kSize);
      // One factor at a time, since their product can leave T's range.
      const auto store_gradient = [&](void* tensor, Index row, int start, int length, T first,
                                      T second) {
        Parameter* result = args.template get_row<Parameter>(tensor, row, length);
        const T first_inverse = 1 / first, second_inverse = 1 / second;
        for (int i = threadIdx.x; result && i < length; i += blockDim.x) {
          result[i] = sums[start + i] * first_inverse * second_inverse;
        }
      };
      store_gradient(args.dbeta, pair, Base::kBetaStart, args.lookback, factors.k, factors.alpha);
      store_gradient(args.dalpha, pair, this->get_alpha_start(), args.horizon, factors.k,
                     factors.beta);
      if (pair % args.maps_in == 0) {
        store_gradient(args.dbias, pair / args.maps_in, this->get_bias_start(), args.horizon, 1, 1);
      }
      Parameter* dk = args.template get_row<Parameter>(args.dk, pair, args.get_lag_count());
      if (!dk) return;

      fft.run_inner_passes(points, {}, {0, 1}, [&](auto radix, auto* x, auto* w, auto bins) {
        constexpr int R = decltype(radix)::value;
        LK_UNROLL for (int r = 0; r < R; r++) x[r] =
            reinterpret_cast<const Complex<T>*>(sums)[bins[r]];
        run_inner_butterfly<T, R, true>(x, 1, w);
      });
      const T alpha_inverse = 1 / factors.alpha, beta_inverse = 1 / factors.beta;
      fft.run_last_pass(true, points, [&](int first, auto& values) {
        this->for_each_lag(first, [&](int r, int lag, T weight) {
          dk[lag] = values[r] * weight * alpha_inverse * beta_inverse;
        });
      });
    });
  }
};

}  // namespace lk::gpu
