// A layer's gradients by FFT: their sums over one tile of rows, and the totals of all tiles.
#pragma once

#include "cpu/partial_sums.h"
#include "lag/cpu/fft/pass.h"

namespace lk::LK_ISA {

template <class T>
class FftGradients : protected TilePass<T> {
 protected:
  using Base = TilePass<T>;
  using Base::pair_count_, Base::plan_, Base::pair_fft_, Base::thread_count_, Base::W;
  using typename Base::V;

 public:
  static constexpr Index kTilesPerFlush = 64;  // bounds the rounding error of a lane's sum

  FftGradients(const LagPlan& plan, Index row_count, const LagParameters& gradients,
               const PairScaling* scalings, int thread_count, Index slice_count)
      : Base(plan, row_count, scalings, thread_count),
        gradients_(gradients),
        channel_size_(plan.get_gradient_size()),
        totals_(plan.channel_count * channel_size_, slice_count) {}

  // Each thread's part of `scratch` starts with the FFT's workspace.
  void load_parameters(const LagParameters& parameters, const Buffer<V>& scratch) {
    this->fill_table(parameters, scratch, false);
  }

  // Uninitialized: each pair's gradients, then each map's bias.
  double* get_totals(Index slice, Index channel) const {
    return totals_.get_slice(slice, channel * channel_size_);
  }

  // Adds pair (m, n)'s terms to `pair_sums` and, if `needs_dx`, to `dx`.
  void accumulate_pair(Index channel, Index m, Index n, const V* x, const V* g, V* dx,
                       bool needs_dx, V* pair_sums, V* workspace, PrefetchQueue& prefetcher) const {
    const Index pair = (channel * plan_.maps_out + m) * plan_.maps_in + n;
    const PairSums<T> accumulators{dx,
                                   pair_sums,
                                   pair_sums + plan_.get_beta_start(),
                                   pair_sums + plan_.get_alpha_start(),
                                   this->get_factors(pair).product,
                                   needs_dx || gradients_.beta,
                                   gradients_.alpha != nullptr};
    pair_fft_.run_backward(this->get_pair(channel, m, n), x, g, accumulators, workspace,
                           prefetcher);
  }

  // Call it once, after all slices. It overwrites the table.
  void store_gradients(const Buffer<V>& scratch) const {
    parallel_for(ceil_div(pair_count_, W), thread_count_, [&](Index group, int thread_index) {
      store_group(group, scratch.get_part(thread_index));
    });
  }

 private:
  // Reduces the slices for kLanes<T> pairs, and stores their gradients_.
  void store_group(Index group, V* workspace) const {
    const Index pair_size = plan_.get_pair_size(), N = plan_.maps_in;
    for (Index pair = group * W; pair < std::min((group + 1) * W, pair_count_); pair++) {
      const Index channel = pair / plan_.get_pairs_per_channel(),
                  pair_in_channel = pair % plan_.get_pairs_per_channel();
      const double* total =
          totals_.reduce_range(channel * channel_size_ + pair_in_channel * pair_size, pair_size);
      const FftFactors<T> factors = this->get_factors(pair);
      const double k_inverse = 1.0 / factors.k, alpha_inverse = 1.0 / factors.alpha,
                   beta_inverse = 1.0 / factors.beta;
      gather_from_slots(total + plan_.get_beta_start(), plan_.input_layout, gradients_.beta, pair,
                        k_inverse * alpha_inverse);
      gather_from_slots(total + plan_.get_alpha_start(), plan_.output_layout, gradients_.alpha,
                        pair, k_inverse * beta_inverse);
      // The table is no longer needed, and has the layout that `invert_spectra` reads.
      std::transform(total, total + plan_.kernel_layout.size, this->get_table_entry(pair),
                     [gain = alpha_inverse * beta_inverse](double value) { return value * gain; });
      if (gradients_.bias && pair % N == 0) {
        const Index start = plan_.get_pairs_per_channel() * pair_size +
                            pair_in_channel / N * plan_.output_layout.size;
        gather_from_slots(
            totals_.reduce_range(channel * channel_size_ + start, plan_.output_layout.size),
            plan_.output_layout, gradients_.bias, pair / N);
      }
    }
    if (!gradients_.k) return;
    load_columns<T>(this->get_spectrum_rows(group), [=](Index i, V v) { workspace[i] = v; });
    pair_fft_.invert_spectra(this->get_lag_rows(gradients_.k, group), workspace);
  }

  static void gather_from_slots(const double* total, const TileLayout& layout, void* gradient,
                                Index row, double gain = 1) {
    if (!gradient) return;
    T* destination = static_cast<T*>(gradient) + row * layout.slots.size();
    for (const int32_t slot : layout.slots) *destination++ = T(total[slot] * gain);
  }

  const LagParameters gradients_;
  const Index channel_size_;
  const PartialSums<double> totals_;
};

}  // namespace lk::LK_ISA
