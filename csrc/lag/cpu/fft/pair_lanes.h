// The FFT route for few rows: each SIMD lane holds one pair of maps, of any channel.
//
// A thread transforms the parameters of a vector of pairs at a time, takes every row through them,
// and adds the lanes to its partial sums.
#pragma once

#include "lag/cpu/fft/pair.h"
#include "lag/cpu/pair_slices.h"
#include "lag/scaling.h"

namespace lk::LK_ISA {

template <class T>
class PairLanes : PairSlicePass<T> {
  using Base = PairSlicePass<T>;
  using Base::allocate_partials, Base::copy_maps, Base::get_first_group, Base::get_map_index,
      Base::get_offset;
  using Base::input_, Base::output_, Base::pair_count_, Base::parameters_, Base::slice_count_,
      Base::stride_;
  using Base::plan_, Base::row_count_, Base::thread_count_, Base::W;
  using typename Base::MapLayout, typename Base::V;

 public:
  PairLanes(const LagPlan& plan, const LagArgs& args, const PairScaling* scalings, int thread_count)
      : Base(plan, args, W, thread_count),
        scalings_(scalings),
        pair_fft_(plan),
        scratch_(pair_fft_.get_scratch_size() + 2 * plan.get_pair_size() +
                     2 * plan.input_layout.size + plan.output_layout.size + stride_,
                 slice_count_) {}

  void run(const LagForwardArgs& args) const {
    const Buffer<T> x = copy_maps(args.x, input_, {}), partials = allocate_partials(output_);
    for_each_group(partials, output_, [&](const Group& group, const Scratch& scratch) {
      PrefetchQueue no_prefetch;
      for (Index row = 0; row < row_count_; row++) {
        load_lanes(x, input_, group, row, scratch.x, scratch.staging);
        fill_zeros(scratch.y, plan_.output_layout.size);
        pair_fft_.run_forward(scratch.table, scratch.x, nullptr, scratch.y, scratch.workspace,
                              no_prefetch);
        add_lanes(scratch.y, output_, group, row, scratch.staging);
      }
    });
    this->store_output(args, partials, kDtype<T>);
  }

  void run(const LagBackwardArgs& args) const {
    const LagParameters& gradients = args.gradients;
    const Buffer<T> x = copy_maps(args.x, input_, {}),
                    g = copy_maps(args.grad, output_, args.slope);
    const Buffer<T> partials = allocate_partials(input_);
    for_each_group(partials, input_, [&](const Group& group, const Scratch& scratch) {
      const PairSums<T, V> sums{scratch.dx,
                                scratch.sums,
                                scratch.sums + plan_.get_beta_start(),
                                scratch.sums + plan_.get_alpha_start(),
                                group.product,
                                args.dx.data || gradients.beta,
                                gradients.alpha != nullptr};
      fill_zeros(scratch.sums, plan_.get_pair_size());
      PrefetchQueue no_prefetch;
      for (Index row = 0; row < row_count_; row++) {
        load_lanes(x, input_, group, row, scratch.x, scratch.staging);
        load_lanes(g, output_, group, row, scratch.y, scratch.staging);
        fill_zeros(scratch.dx, plan_.input_layout.size);
        pair_fft_.run_backward(scratch.table, scratch.x, scratch.y, sums, scratch.workspace,
                               no_prefetch);
        if (args.dx.data) add_lanes(scratch.dx, input_, group, row, scratch.staging);
      }
      const V k_inverse = 1 / group.k, alpha_inverse = 1 / group.alpha,
              beta_inverse = 1 / group.beta;
      store_scale_gradient(sums.beta, input_, group, gradients.beta, k_inverse, alpha_inverse);
      store_scale_gradient(sums.alpha, output_, group, gradients.alpha, k_inverse, beta_inverse);
      if (!gradients.k) return;
      for (Index i = 0; i < plan_.kernel_layout.size; i++) {
        scratch.workspace[i] = sums.kernel[i] * alpha_inverse * beta_inverse;
      }
      pair_fft_.invert_spectra(group.get_rows(gradients.k, plan_.get_lag_count()),
                               scratch.workspace);
    });
    this->store_dx_and_dbias(args, partials, g, kDtype<T>);
  }

 private:
  struct Group {
    Index first_pair, count;
    T* partials;                // of the slice, indexed like a copy of all maps
    V k, alpha, beta, product;  // FftFactors

    TensorRows get_rows(void* parameter, Index length) const {
      return {parameter, kDtype<T>, first_pair * length, count, length, length};
    }
  };

  struct Scratch {
    V *workspace, *sums, *x, *dx, *y;
    PairTable<V> table;
    MatrixView<T> staging;  // a row for each lane
  };

  const int32_t* get_slots(const MapLayout& layout) const {
    return (layout.is_output ? plan_.output_layout : plan_.input_layout).slots.data();
  }

  // Calls f(group, scratch) with the group's parameters in `scratch.table`.
  template <class F>
  void for_each_group(const Buffer<T>& partials, const MapLayout& layout, F f) const {
    parallel_for(slice_count_, thread_count_, [&](Index slice, int) {
      V *workspace = scratch_.get_part(slice), *table = workspace + pair_fft_.get_scratch_size();
      V *sums = table + plan_.get_pair_size(), *x = sums + plan_.get_pair_size();
      V *dx = x + plan_.input_layout.size, *y = dx + plan_.input_layout.size;
      V *beta = table + plan_.get_beta_start(), *alpha = table + plan_.get_alpha_start();
      const MatrixView<T> staging{reinterpret_cast<T*>(y + plan_.output_layout.size), stride_};
      const Scratch scratch{workspace, sums, x, dx, y, {table, beta, alpha}, staging};
      fill_zeros(beta, sums - beta),
          fill_zeros(x, y + plan_.output_layout.size - x);  // for the padding

      T* slice_partials = this->clear_partials(partials, layout, slice);
      for (Index index = get_first_group(slice); index < get_first_group(slice + 1); index++) {
        const V ones = broadcast_scalar<T>(1);
        Group group{index * W,
                    std::min<Index>(W, pair_count_ - index * W),
                    slice_partials,
                    ones,
                    ones,
                    ones,
                    ones};
        for (Index i = 0; i < group.count; i++) {
          const FftFactors<T> factors(scalings_[group.first_pair + i], 2.0 * plan_.fft.size);
          group.k[i] = factors.k, group.alpha[i] = factors.alpha, group.beta[i] = factors.beta;
          group.product[i] = factors.product;
        }
        pair_fft_.compute_spectra(group.get_rows(parameters_.k, plan_.get_lag_count()), group.k,
                                  workspace);
        std::copy_n(workspace, plan_.kernel_layout.size, table);
        load_scale(parameters_.beta, input_, group, beta, group.beta, ones);
        // In forward, alpha also undoes the factors.
        load_scale(parameters_.alpha, output_, group, alpha, group.alpha,
                   layout.is_output ? group.product : ones);
        f(group, scratch);
      }
    });
  }

  // The two factors are applied separately, because their product may overflow.
  void load_scale(void* scale, const MapLayout& layout, const Group& group, V* tile, V first_factor,
                  V second_factor) const {
    const auto store = [=, slots = get_slots(layout)](Index p, V value)
                           LK_LAMBDA { tile[slots[p]] = value * first_factor * second_factor; };
    if (scale) return load_columns<T>(group.get_rows(scale, layout.length), store);
    for (Index p = 0; p < layout.length; p++) store(p, broadcast_scalar<T>(1));
  }

  void store_scale_gradient(const V* sums, const MapLayout& layout, const Group& group,
                            void* gradient, V first_factor, V second_factor) const {
    if (!gradient) return;
    store_columns<T>(group.get_rows(gradient, layout.length),
                     [=, slots = get_slots(layout)](Index p) {
                       return sums[slots[p]] * first_factor * second_factor;
                     });
  }

  void load_lanes(const Buffer<T>& maps, const MapLayout& layout, const Group& group, Index row,
                  V* tile, MatrixView<T> staging) const {
    for (Index i = 0; i < group.count; i++) {
      const Index offset = get_offset(layout, get_map_index(layout, group.first_pair + i), row);
      std::copy_n(maps.get_part() + offset, layout.length, staging.get_pointer(i, 0));
    }
    load_columns<T>({staging.data, kDtype<T>, 0, group.count, layout.length, stride_},
                    [=, slots = get_slots(layout)](Index p, V v) { tile[slots[p]] = v; });
  }

  void add_lanes(const V* tile, const MapLayout& layout, const Group& group, Index row,
                 MatrixView<T> staging) const {
    store_columns<T>({staging.data, kDtype<T>, 0, group.count, layout.length, stride_},
                     [=, slots = get_slots(layout)](Index p) { return tile[slots[p]]; });
    for (Index i = 0; i < group.count; i++) {
      const Index offset = get_offset(layout, get_map_index(layout, group.first_pair + i), row);
      add_array(group.partials + offset, staging.get_pointer(i, 0), layout.length);
    }
  }

  const PairScaling* scalings_;
  const PairFft<T> pair_fft_;
  const Buffer<V> scratch_;
};

}  // namespace lk::LK_ISA
