// The FFT route's forward pass. A task loads all input maps of one tile of rows. For each output
// map it then sums the bias and the pairs' products, applies the activation, and stores the result.
#pragma once

#include "lag/cpu/fft/products.h"

namespace lk::LK_ISA {

template <class T>
class FftForward : FftProducts<T> {
  using Base = FftProducts<T>;
  using Base::plan_, Base::pair_fft_, Base::thread_count_, Base::tile_count_;
  using typename Base::TileIndex, typename Base::V;

 public:
  FftForward(const LagPlan& plan, const LagForwardArgs& args, const PairScaling* scalings,
             int thread_count)
      : Base(plan, args.row_count, scalings, thread_count), args_(args) {}

  void run() {
    if (tile_count_ == 0) return;
    const Index slope_size = args_.slope.data ? plan_.output_layout.size : 0;
    const Buffer<V> scratch(pair_fft_.get_scratch_size() + plan_.maps_in * plan_.input_layout.size +
                                plan_.output_layout.size + slope_size,
                            thread_count_);
    this->load_parameters(args_.parameters, scratch);
    this->prefault_output(args_.y);
    this->prefault_output(args_.slope);

    // With too few tiles for all threads, each tile's output maps are split into parts.
    const Index total_tile_count = plan_.channel_count * tile_count_;
    const Index part_count =
        thread_count_ == 1
            ? 1
            : std::min(plan_.maps_out, ceil_div(4 * thread_count_, total_tile_count));
    const Buffer<bool> is_padding_zeroed(1, thread_count_);
    for (int thread_index = 0; thread_index < thread_count_; thread_index++)
      *is_padding_zeroed.get_part(thread_index) = false;

    parallel_for(total_tile_count * part_count, thread_count_, [&](Index task, int thread_index) {
      const Index part = task % part_count, tile = task / part_count % tile_count_,
                  channel = task / part_count / tile_count_;
      V *workspace = scratch.get_part(thread_index), *x = workspace + pair_fft_.get_scratch_size();
      V* y = x + plan_.maps_in * plan_.input_layout.size;
      if (!std::exchange(*is_padding_zeroed.get_part(thread_index), true)) fill_zeros(x, y - x);
      for (Index n = 0; n < plan_.maps_in; n++) {
        this->load_tile(args_.x, {tile, channel, n}, plan_.input_layout,
                        x + n * plan_.input_layout.size);
      }
      PrefetchQueue prefetcher;
      this->enqueue_tile_prefetch(args_.y, tile, channel, plan_.maps_out, plan_.output_layout,
                                  prefetcher);
      this->enqueue_tile_prefetch(args_.slope, tile, channel, plan_.maps_out, plan_.output_layout,
                                  prefetcher);
      this->enqueue_tile_prefetch(args_.x, tile + 1, channel, plan_.maps_in, plan_.input_layout,
                                  prefetcher);
      const Index end = plan_.maps_out * (part + 1) / part_count;
      for (Index m = plan_.maps_out * part / part_count; m < end; m++) {
        this->compute_map(channel, m, x, y, workspace, prefetcher);
        activate_and_store(y, {tile, channel, m});
      }
    });
  }

 private:
  void activate_and_store(V* y, TileIndex tile_index) const {
    V* slope = args_.slope.data ? y + plan_.output_layout.size : nullptr;
    if (plan_.activation != Activation::none) {
      this->apply_activation(y, y, plan_.output_layout.slots.data(), slope);
    }
    this->store_tile(y, args_.y, tile_index, plan_.output_layout);
    if (slope) this->store_tile(slope, args_.slope, tile_index, plan_.output_layout);
  }

  const LagForwardArgs& args_;
};

}  // namespace lk::LK_ISA
