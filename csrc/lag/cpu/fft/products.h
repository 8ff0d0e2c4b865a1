// A layer's forward computation on one tile of rows, by FFT.
#pragma once

#include "cpu/activation.h"
#include "lag/cpu/fft/pass.h"

namespace lk::LK_ISA {

template <class T>
class FftProducts : protected TilePass<T> {
 protected:
  using Base = TilePass<T>;
  using Base::plan_, Base::pair_fft_;
  using typename Base::V;

 public:
  FftProducts(const LagPlan& plan, Index row_count, const PairScaling* scalings, int thread_count)
      : Base(plan, row_count, scalings, thread_count),
        biases_(plan.channel_count * plan.maps_out * plan.output_layout.size) {}

  // Each thread's part of `scratch` starts with the FFT's workspace.
  void load_parameters(const LagParameters& parameters, const Buffer<V>& scratch) {
    this->fill_table(parameters, scratch, true);
    for (Index m = 0; m < plan_.channel_count * plan_.maps_out; m++) {
      Base::scatter_to_slots(parameters.bias, m, T(0), plan_.output_layout, get_bias(m));
    }
  }

  // Computes output map m before the activation, from all input maps `x`.
  void compute_map(Index channel, Index m, const V* x, V* y, V* workspace,
                   PrefetchQueue& prefetcher) const {
    const T* bias = get_bias(channel * plan_.maps_out + m);
    for (Index n = 0; n < plan_.maps_in; n++) {
      pair_fft_.run_forward(this->get_pair(channel, m, n), x + n * plan_.input_layout.size,
                            n ? nullptr : bias, y, workspace, prefetcher);
    }
  }

  // Writes each activated y[h] to output[output_slots[h]], and its slope to h's slot of `slope`,
  // unless that is null.
  void apply_activation(const V* y, V* output, const int32_t* output_slots, V* slope) const {
    const int32_t* slots = plan_.output_layout.slots.data();
    const auto apply = [=, horizon = plan_.horizon](auto activation) LK_LAMBDA {
      for (Index h = 0; h < horizon; h++) {
        const int32_t slot = slots[h];
        const ActivationResult<V> result = activation(y[slot]);
        output[output_slots[h]] = result.value;
        if (slope) slope[slot] = result.slope;
      }
    };
    if (plan_.activation != Activation::none) return dispatch_activation(plan_.activation, apply);
    apply([](V z) LK_LAMBDA { return ActivationResult<V>{z, broadcast_scalar<T>(1)}; });
  }

 private:
  T* get_bias(Index map) const { return biases_.get_part() + map * plan_.output_layout.size; }

  const Buffer<T> biases_;
};

}  // namespace lk::LK_ISA
