// The FFT route's backward pass, for all five gradients at once.
//
// A task takes a slice of the rows and a range of the input maps of one channel, so no two tasks
// write the same value. Parameter gradients accumulate per SIMD lane, and are summed across lanes
// once per kTilesPerFlush tiles.
#pragma once

#include "lag/cpu/fft/gradients.h"

namespace lk::LK_ISA {

template <class T>
class FftBackward : FftGradients<T> {
  using Base = FftGradients<T>;
  using Base::kTilesPerFlush, Base::plan_, Base::pair_fft_, Base::thread_count_, Base::tile_count_;
  using typename Base::TileIndex, typename Base::V;

 public:
  FftBackward(const LagPlan& plan, const LagBackwardArgs& args, const PairScaling* scalings,
              int thread_count)
      : FftBackward(plan, args, scalings, thread_count,
                    choose_partition(plan, ceil_div(args.row_count, kLanes<T>), thread_count)) {}

  void run() {
    const Buffer<V> scratch(pair_fft_.get_scratch_size() + get_tiles_size() + get_sums_size(),
                            thread_count_);
    this->load_parameters(args_.parameters, scratch);
    this->prefault_output(args_.dx);
    parallel_for(plan_.channel_count * partition_.slice_count * partition_.part_count,
                 thread_count_, [&](Index task, int thread_index) {
                   accumulate_gradients(task, scratch.get_part(thread_index));
                 });
    this->store_gradients(scratch);
  }

 private:
  static constexpr Index kCachedVectors = (192 << 10) / sizeof(V);  // part of the L2 cache

  struct Partition {
    Index slice_count, part_count;  // of a channel's rows, and of its input maps
    Index tiles_per_batch;          // tiles that one pair processes before the next pair
    bool sums_fit_cache;
  };

  FftBackward(const LagPlan& plan, const LagBackwardArgs& args, const PairScaling* scalings,
              int thread_count, const Partition& partition)
      : Base(plan, args.row_count, args.gradients, scalings, thread_count, partition.slice_count),
        args_(args),
        partition_(partition) {}

  static Partition choose_partition(const LagPlan& plan, Index tile_count, int thread_count) {
    const Index pair_count = plan.get_pairs_per_channel();
    const bool sums_fit_cache =
        pair_count == 1 || pair_count * plan.get_pair_size() <= kCachedVectors;
    const Index task_count = get_tasks_per_channel(plan.channel_count, thread_count);
    // Each slice has its own totals, so large layers are partitioned by maps first.
    const Index map_parts = sums_fit_cache ? 1 : std::gcd(task_count, plan.maps_in);
    const Index max_slices = choose_slice_count(tile_count, task_count / map_parts, 32,
                                                plan.channel_count, thread_count);
    const Index slice_count = std::clamp<Index>(tile_count, 1, max_slices);
    const Index tiles_per_batch =
        sums_fit_cache ? 1 : std::clamp<Index>(ceil_div(tile_count, slice_count), 1, 8);
    return {slice_count,
            std::min(plan.maps_in, std::max(map_parts, ceil_div(task_count, slice_count))),
            tiles_per_batch, sums_fit_cache};
  }

  Index get_tiles_size() const {
    return partition_.tiles_per_batch *
           (plan_.maps_out * plan_.output_layout.size + 2 * plan_.input_layout.size);
  }

  // Each pair has its own accumulators if all fit in the cache. Otherwise the pairs reuse one set.
  Index get_pair_sums_size() const {
    return (partition_.sums_fit_cache ? plan_.get_pairs_per_channel() : 1) * plan_.get_pair_size();
  }
  Index get_sums_size() const {
    return get_pair_sums_size() + plan_.maps_out * plan_.output_layout.size;
  }

  void accumulate_gradients(Index task, V* workspace) const {
    const Index part = task % partition_.part_count,
                slice = task / partition_.part_count % partition_.slice_count;
    const Index channel = task / partition_.part_count / partition_.slice_count;
    const Index M = plan_.maps_out, N = plan_.maps_in, input_size = plan_.input_layout.size,
                output_size = plan_.output_layout.size;
    const Index first_map = N * part / partition_.part_count,
                end_map = N * (part + 1) / partition_.part_count;
    const Index first = tile_count_ * slice / partition_.slice_count,
                end = tile_count_ * (slice + 1) / partition_.slice_count;
    const Index pair_size = plan_.get_pair_size();
    const bool needs_bias_gradient = args_.gradients.bias && part == 0;

    V *g = workspace + pair_fft_.get_scratch_size(),
      *x = g + partition_.tiles_per_batch * M * output_size,
      *dx = x + partition_.tiles_per_batch * input_size;
    V *sums = g + get_tiles_size(), *bias_sums = sums + get_pair_sums_size();
    fill_zeros(g, get_tiles_size() + get_sums_size());
    double *totals = this->get_totals(slice, channel), *bias_totals = totals + M * N * pair_size;
    for (Index m = 0; m < M; m++) {
      fill_zeros(totals + (m * N + first_map) * pair_size, (end_map - first_map) * pair_size);
    }
    if (needs_bias_gradient) fill_zeros(bias_totals, M * output_size);

    for (Index tile = first; tile < end; tile += partition_.tiles_per_batch) {
      const Index count = std::min(partition_.tiles_per_batch, end - tile),
                  processed_count = tile + count - first;
      const bool must_flush = tile + count == end || processed_count % kTilesPerFlush < count;
      for (Index t = 0; t < count; t++) {
        for (Index m = 0; m < M; m++) {
          V* tile_g = g + (m * partition_.tiles_per_batch + t) * output_size;
          load_gradient({tile + t, channel, m}, tile_g);
          if (!needs_bias_gradient) continue;
          for (Index h = 0; h < output_size; h++) bias_sums[m * output_size + h] += tile_g[h];
        }
      }
      if (needs_bias_gradient && must_flush)
        flush_lane_sums<T>(bias_sums, M * output_size, bias_totals);

      PrefetchQueue prefetcher;
      if (partition_.sums_fit_cache) {
        this->enqueue_tile_prefetch(args_.dx, tile, channel, N, plan_.input_layout, prefetcher);
        this->enqueue_tile_prefetch(args_.grad, tile + 1, channel, M, plan_.output_layout,
                                    prefetcher);
        this->enqueue_tile_prefetch(args_.slope, tile + 1, channel, M, plan_.output_layout,
                                    prefetcher);
        this->enqueue_tile_prefetch(args_.x, tile + 1, channel, N, plan_.input_layout, prefetcher);
      }
      for (Index n = first_map; n < end_map; n++) {
        for (Index t = 0; t < count; t++) {
          this->load_tile(args_.x, {tile + t, channel, n}, plan_.input_layout, x + t * input_size);
        }
        fill_zeros(dx, count * input_size);
        for (Index m = 0; m < M; m++) {
          V* pair_sums = sums + (partition_.sums_fit_cache ? (m * N + n) * pair_size : 0);
          for (Index t = 0; t < count; t++) {
            this->accumulate_pair(channel, m, n, x + t * input_size,
                                  g + (m * partition_.tiles_per_batch + t) * output_size,
                                  dx + t * input_size, args_.dx.data, pair_sums, workspace,
                                  prefetcher);
          }
          if (must_flush || !partition_.sums_fit_cache)
            flush_lane_sums<T>(pair_sums, pair_size, totals + (m * N + n) * pair_size);
        }
        for (Index t = 0; args_.dx.data && t < count; t++) {
          this->store_tile(dx + t * input_size, args_.dx, {tile + t, channel, n},
                           plan_.input_layout);
        }
      }
    }
  }

  // The gradient before the activation.
  void load_gradient(TileIndex tile_index, V* g) const {
    this->load_tile(args_.grad, tile_index, plan_.output_layout, g);
    if (!args_.slope.data) return;
    load_columns<T>(this->get_rows(args_.slope, tile_index, plan_.output_layout),
                    [g, slots = plan_.output_layout.slots.data()](Index h, V slope) {
                      g[slots[h]] = apply_slope(g[slots[h]], slope);
                    });
  }

  const LagBackwardArgs& args_;
  const Partition partition_;
};

}  // namespace lk::LK_ISA
