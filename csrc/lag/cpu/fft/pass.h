// The base class of the FFT route: the table of spectra and scales, and tile loads and stores.
#pragma once

#include "lag/cpu/fft/pair.h"
#include "lag/cpu/fft/scalings.h"
#include "lag/cpu/pass.h"

namespace lk::LK_ISA {

template <class T>
class TilePass : protected LagPass<T> {
 protected:
  using Base = LagPass<T>;
  using Base::plan_, Base::row_count_, Base::thread_count_, Base::W;
  using typename Base::V;

  // Identifies kLanes<T> rows of one map.
  struct TileIndex {
    Index tile, channel, map;
  };

  TilePass(const LagPlan& plan, Index row_count, const PairScaling* scalings, int thread_count)
      : Base(plan, row_count, thread_count),
        pair_fft_(plan),
        tile_count_(ceil_div(row_count, W)),
        pair_count_(plan.channel_count * plan.get_pairs_per_channel()),
        scalings_(scalings),
        table_(pair_count_ * plan.get_pair_size()) {}

  // Transforms one pair per SIMD lane. Each thread's part of `scratch` starts with the FFT's
  // workspace. If `is_forward`, the stored alpha also undoes the FftFactors.
  void fill_table(const LagParameters& parameters, const Buffer<V>& scratch, bool is_forward) {
    parallel_for(ceil_div(pair_count_, W), thread_count_, [&](Index group, int thread_index) {
      V k_factors{};
      for (Index pair = group * W; pair < std::min((group + 1) * W, pair_count_); pair++) {
        const FftFactors<T> factors = get_factors(pair);
        const T gain = is_forward ? factors.product : 1;
        k_factors[pair % W] = factors.k;
        scatter_to_slots(parameters.beta, pair, T(1), plan_.input_layout,
                         get_table_entry(pair) + plan_.get_beta_start(), factors.beta);
        scatter_to_slots(parameters.alpha, pair, T(1), plan_.output_layout,
                         get_table_entry(pair) + plan_.get_alpha_start(), factors.alpha, gain);
      }
      V* workspace = scratch.get_part(thread_index);
      pair_fft_.compute_spectra(get_lag_rows(parameters.k, group), k_factors, workspace);
      store_columns<T>(get_spectrum_rows(group), [=](Index i) { return workspace[i]; });
    });
  }

  FftFactors<T> get_factors(Index pair) const { return {scalings_[pair], 2.0 * plan_.fft.size}; }

  // Stores one row of `parameter` in tile order, or `default_value` if it is null. The two factors
  // are applied separately, because their product may overflow.
  static void scatter_to_slots(const void* parameter, Index row, T default_value,
                               const TileLayout& layout, T* destination, T first_factor = 1,
                               T second_factor = 1) {
    const Index length = layout.slots.size();
    if (length < layout.size) fill_zeros(destination, layout.size);
    const T* values = static_cast<const T*>(parameter);
    for (Index p = 0; p < length; p++) {
      destination[layout.slots[p]] = values ? values[row * length + p] : default_value;
    }
    for (Index i = 0; i < layout.size; i++)
      destination[i] = destination[i] * first_factor * second_factor;
  }

  T* get_table_entry(Index pair) const { return table_.get_part() + pair * plan_.get_pair_size(); }

  PairTable<T> get_pair(Index channel, Index m, Index n) const {
    const T* start = get_table_entry((channel * plan_.maps_out + m) * plan_.maps_in + n);
    return {start, start + plan_.get_beta_start(), start + plan_.get_alpha_start()};
  }

  TensorRows get_lag_rows(void* k, Index group) const {
    return get_pair_rows(k, group, plan_.get_lag_count(), plan_.get_lag_count());
  }

  TensorRows get_spectrum_rows(Index group) const {
    return get_pair_rows(table_.get_part(), group, plan_.kernel_layout.size, plan_.get_pair_size());
  }

  TensorRows get_rows(const LagTensor& tensor, TileIndex tile_index,
                      const TileLayout& layout) const {
    const Index row = tile_index.tile * W, count = std::min<Index>(W, row_count_ - row);
    return Base::get_rows(tensor, {tile_index.channel, row, count}, layout.slots.size(),
                          tile_index.map);
  }

  // Does not write the tile's padding.
  void load_tile(const LagTensor& tensor, TileIndex tile_index, const TileLayout& layout,
                 V* tile) const {
    load_columns<T>(get_rows(tensor, tile_index, layout),
                    [tile, slots = layout.slots.data()](Index p, V v) { tile[slots[p]] = v; });
  }

  void store_tile(const V* tile, const LagTensor& tensor, TileIndex tile_index,
                  const TileLayout& layout) const {
    store_columns<T>(get_rows(tensor, tile_index, layout),
                     [tile, slots = layout.slots.data()](Index p) { return tile[slots[p]]; });
  }

  // Enqueues all maps of a tile for prefetching, if they are contiguous.
  void enqueue_tile_prefetch(const LagTensor& tensor, Index tile, Index channel, Index map_count,
                             const TileLayout& layout, PrefetchQueue& prefetcher) const {
    TensorRows tile_rows = get_rows(tensor, {tile, channel, 0}, layout);
    if (map_count > 1 && tensor.strides[2] != tile_rows.length) return;
    tile_rows.length *= map_count;
    enqueue_prefetch(tile_rows, prefetcher);
  }

  const PairFft<T> pair_fft_;
  const Index tile_count_, pair_count_;

 private:
  TensorRows get_pair_rows(void* data, Index group, Index length, Index stride) const {
    return {data,   kDtype<T>, group * W * stride, std::min<Index>(W, pair_count_ - group * W),
            length, stride};
  }

  const PairScaling* scalings_;
  Buffer<T> table_;  // [channels, maps_out, maps_in, pair_size]
};

}  // namespace lk::LK_ISA
