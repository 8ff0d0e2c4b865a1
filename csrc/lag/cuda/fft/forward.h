// The forward pass. A task computes one output map of one tile of rows. For each input map it
// applies beta, the FFT, the spectrum, the inverse FFT and alpha, and accumulates in shared memory.
#pragma once

#include "lag/cuda/fft/pairs.h"

namespace lk::gpu {

template <class Base, class Element, class Parameter>
struct FftForward : Base {
  static constexpr int kMinBlocks = 2;  // which limits it to 128 registers
  using Base::args;
  using T = typename Base::Real;
  using V = typename Base::V;
  using Positions = typename Base::Positions;
  using Values = typename Base::Values;

  LK_HOST_DEVICE void run() const {
    const auto fft = this->get_fft();
    Complex<V>* u = get_shared_memory<Complex<V>>();
    V* sums = reinterpret_cast<V*>(u + fft.kPoints);
    const Index tile_count = this->get_tile_count();
    for_each_task(tile_count * args.channel_count * args.maps_out, [&](Index task) {
      // Neighbouring tasks share their rows, which therefore come from the L2 cache.
      const int m = task % args.maps_out;
      const Index tile = task / args.maps_out % tile_count,
                  channel = task / args.maps_out / tile_count;
      const Index series = channel * args.maps_out + m;

      LK_NO_UNROLL for (int n = 0; n < args.maps_in; n++) {
        const T* table = this->get_table(series * args.maps_in + n);
        fft.run_first_pass(this->input_has_upper_half(), u, [&](int first, Values& values) {
          const Positions inputs{first, args.lookback};
          inputs.template load_values<Element>(args.x, this->get_input_offset(tile, channel, n),
                                               values);
          inputs.apply_scales(table + Base::kBetaStart, values);
        });
        fft.run_inner_passes(u, {0, 1}, {0, 1}, [&](auto radix, auto* points, auto* w, auto bins) {
          Complex<T> spectrum[decltype(radix)::value];
          Complex<V> unused_bins[decltype(radix)::value];
          bins.load_bins(reinterpret_cast<const Complex<T>*>(table), spectrum);
          filter_leaf<false>(points, w, spectrum, unused_bins, [] {});
        });
        fft.run_last_pass(this->output_has_upper_half(), u, [&](int first, Values& values) {
          const Positions outputs{first, args.horizon};
          const T gain = table[this->get_bias_start()];
          LK_UNROLL for (int r = 0; r < Positions::kCount; r++) {
            const T alpha = table[this->get_alpha_start() + outputs[r]] * gain;
            values[r] = (n ? sums[outputs[r]] : V{}) + values[r] * alpha;
          }
          if (n + 1 == args.maps_in) {
            return store_outputs(outputs, series, this->get_output_offset(tile, channel, m),
                                 values);
          }
          LK_UNROLL for (int r = 0; r < Positions::kCount; r++) sums[outputs[r]] = values[r];
        });
      }
    });
  }

 private:
  LK_HOST_DEVICE void store_outputs(Positions outputs, Index series, TileOffset offset,
                                    Values& values) const {
    const Parameter* bias = args.template get_row<Parameter>(args.bias, series, args.horizon);
    LK_UNROLL for (int r = 0; r < Positions::kCount; r++) {
      const T shift = bias && outputs.is_inside(r) ? T(bias[outputs[r]]) : T(0);
      values[r] = V::generate_lanes([&](int i) { return values[r].values[i] + shift; });
    }
    if (args.activation != Activation::none) {
      Values slopes;
      LK_UNROLL for (int r = 0; r < Positions::kCount; r++) {
        LK_UNROLL for (int i = 0; i < V::kCount; i++) {
          slopes[r].values[i] = apply_activation(args.activation, values[r].values[i]);
        }
      }
      if (args.slope) outputs.template store_values<Element>(args.slope, offset, slopes);
    }
    outputs.template store_values<Element>(args.y, offset, values);
  }
};

}  // namespace lk::gpu
