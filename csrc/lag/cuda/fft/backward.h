// The backward pass, with the four transforms per pair of lag/cpu/fft/pair.h.
//
// A task takes one input map over a span of tiles, and loops over the output maps. It is the only
// writer of its part of dx and of one partial sum of each of its pairs' gradients, so it needs no
// atomics.
#pragma once

#include "lag/cuda/fft/pairs.h"

namespace lk::gpu {

template <class Base, class Element>
struct FftBackward : Base {
  using Base::args;
  using T = typename Base::Real;
  using V = typename Base::V;
  using Positions = typename Base::Positions;
  using Values = typename Base::Values;
  static constexpr int kMaxThreads = sizeof(T) == 4 ? 384 : 256;  // 384 limits it to 168 registers
  static constexpr int kTilesPerFlush = 128;  // bounds the rounding error of a running sum

  LK_HOST_DEVICE void run() const {
    const int sums_size = this->get_sums_size();
    Complex<V>* u = get_shared_memory<Complex<V>>();
    for_each_task(args.span_count * args.channel_count * args.maps_in, [&](Index task) {
      // Neighbouring tasks read the same gradient at about the same time.
      const int n = task % args.maps_in;
      const Index span = task / args.maps_in % args.span_count,
                  channel = task / args.maps_in / args.span_count;
      const Index first = this->get_tile_count() * span / args.span_count;
      const int tile_count = this->get_tile_count() * (span + 1) / args.span_count - first;
      // The workspace holds the running sums if shared memory cannot.
      T* sums = args.running_sums
                    ? args.template get_buffer<T>(args.running_sums) + task * sums_size
                    : reinterpret_cast<T*>(u + 2 * Base::Fft::kPoints);

      LK_NO_UNROLL for (int m = 0; m < args.maps_out; m++) {
        const Index pair = (channel * args.maps_out + m) * args.maps_in + n;
        T* totals = args.template get_buffer<T>(args.pair_sums) + span * args.pair_sums_size +
                    pair * sums_size;
        LK_NO_UNROLL for (int t = 0; t < tile_count; t++) {
          const int phase = t % kTilesPerFlush;
          if (phase == 0) {
            for_each_index_no_unroll(sums_size, [&](int i) { sums[i] = 0; });
            __syncthreads();
          }
          add_tile({this->get_input_offset(first + t, channel, n),
                    this->get_output_offset(first + t, channel, m), this->get_table(pair), m, n},
                   u, sums);
          if (phase == kTilesPerFlush - 1 || t + 1 == tile_count) {
            __syncthreads();
            const bool is_first = t < kTilesPerFlush;
            for_each_index_no_unroll(
                sums_size, [&](int i) { totals[i] = is_first ? sums[i] : totals[i] + sums[i]; });
          }
        }
      }
    });
  }

 private:
  struct TileContext {
    TileOffset input, output;
    const T* table;
    int m, n;
  };

  LK_HOST_DEVICE void add_tile(const TileContext& context, Complex<V>* u, T* sums) const {
    const auto fft = this->get_fft();
    const T *beta = context.table + Base::kBetaStart,
            *alpha = context.table + this->get_alpha_start();
    const Complex<T>* spectra = reinterpret_cast<const Complex<T>*>(context.table);
    Complex<V>* v = u + fft.kPoints;
    fft.run_first_pass(this->input_has_upper_half(), u, [&](int first, Values& values) {
      const Positions inputs{first, args.lookback};
      inputs.template load_values<Element>(args.x, context.input, values);
      inputs.apply_scales(beta, values);
    });
    fft.run_first_pass(this->output_has_upper_half(), v, [&](int first, Values& gradient) {
      const Positions outputs{first, args.horizon};
      load_gradient(outputs, context.output, gradient);
      if (args.dbias && context.n == 0) {
        add_dot_products(outputs, sums + this->get_bias_start(), gradient,
                         [](int) { return V::generate_lanes([](int) { return T(1); }); });
      }
      outputs.apply_scales(alpha, gradient);
    });

    const bool needs_v = args.dx || args.dbeta;
    const typename Base::Fft::ArrayRange inverse{args.dalpha ? 0 : 1, needs_v ? 2 : 1};
    fft.run_inner_passes(u, {0, 2}, inverse, [&](auto radix, auto* points, auto* w, auto bins) {
      constexpr int R = decltype(radix)::value;
      Complex<T> spectrum[R];
      Complex<V> u_bins[R], v_bins[R];
      bins.load_bins(spectra, spectrum);
      filter_leaf<false>(points, w, spectrum, u_bins, [] {});
      filter_leaf<true>(points + fft.kPoints, w, spectrum, v_bins, [&] {
        Complex<T> product[R], *dk = reinterpret_cast<Complex<T>*>(sums);
        bins.load_bins(dk, product);
        LK_UNROLL for (int r = 0; r < R; r++) {
          const Complex<V> p = u_bins[r], q = v_bins[r];
          fft.assume_aligned(dk + bins[r]) = {
              q.im.add_dot(p.im, q.re.add_dot(p.re, product[r].re)),
              q.re.add_dot(-p.im, q.im.add_dot(p.re, product[r].im))};
        }
        // Reloaded, because keeping it would spill registers.
        bins.load_bins(spectra, spectrum);
      });
    });

    if (args.dalpha) {
      fft.run_last_pass(this->output_has_upper_half(), u, [&](int first, Values& values) {
        const Positions outputs{first, args.horizon};
        Values gradient;
        load_gradient(outputs, context.output, gradient);
        add_dot_products(outputs, sums + this->get_alpha_start(), gradient,
                         [&](int r) { return values[r]; });
      });
    }
    if (!needs_v) return;
    fft.run_last_pass(this->input_has_upper_half(), v, [&](int first, Values& values) {
      const Positions inputs{first, args.lookback};
      Values operand;
      if (args.dbeta) {
        inputs.template load_values<Element>(args.x, context.input, operand);
        add_dot_products(inputs, sums + Base::kBetaStart, operand,
                         [&](int r) { return values[r]; });
      }
      if (!args.dx) return;
      const T gain = context.table[this->get_bias_start()];
      LK_UNROLL for (int r = 0; r < Positions::kCount; r++) values[r] =
          values[r] * (beta[inputs[r]] * gain);
      // The sum over output maps stays in T until the last map.
      void* dx_sums =
          sizeof(Element) == sizeof(T) ? args.dx : args.template get_buffer<T>(args.dx_sums);
      if (context.m > 0) {
        inputs.template load_values<T>(dx_sums, context.input, operand);
        LK_UNROLL for (int r = 0; r < Positions::kCount; r++) values[r] = values[r] + operand[r];
      }
      context.m + 1 == args.maps_out
          ? inputs.template store_values<Element>(args.dx, context.input, values)
          : inputs.template store_values<T>(dx_sums, context.input, values);
    });
  }

  // The gradient before the activation.
  LK_HOST_DEVICE void load_gradient(Positions outputs, TileOffset offset, Values& gradient) const {
    outputs.template load_values<Element>(args.y, offset, gradient);
    if (V::kCount > 1 && !offset.row_stride) {  // a row duplicated in both lanes counts once
      LK_UNROLL for (V& value : gradient) value.values[V::kCount - 1] = 0;
    }
    if (!args.slope) return;
    Values slopes;
    outputs.template load_values<Element>(args.slope, offset, slopes);
    LK_UNROLL for (int r = 0; r < Positions::kCount; r++) {
      gradient[r] = V::generate_lanes(
          [&](int i) { return apply_slope(gradient[r].values[i], slopes[r].values[i]); });
    }
  }

  // Adds the sum over rows of values[r] * get_factor(r) to `sums`. All loads are issued first, so
  // that their latencies overlap.
  template <class GetFactor>
  static LK_HOST_DEVICE void add_dot_products(Positions positions, T* sums, const Values& values,
                                              GetFactor get_factor) {
    T previous[Positions::kCount];
    LK_UNROLL for (int r = 0; r < Positions::kCount; r++) previous[r] = sums[positions[r]];
    LK_UNROLL for (int r = 0; r < Positions::kCount; r++) {
      sums[positions[r]] = values[r].add_dot(get_factor(r), previous[r]);
    }
  }
};

}  // namespace lk::gpu
