// One call of a causal convolution: it runs the tasks, and adds up their partial gradients.
#pragma once

#include <atomic>

#include "conv/cpu/direct.h"
#include "conv/cpu/fft.h"

namespace lk::LK_ISA {

template <class T>
class ConvPass {
  static constexpr int W = kLanes<T>;

 public:
  ConvPass(const ConvPlan& plan, const ConvArgs& args)
      : plan_(plan),
        args_(args),
        schedule_(plan.create_schedule(args.row_count, W, args.thread_count, args.is_backward,
                                       can_merge_rows(args.x) && can_merge_rows(args.grad))),
        series_count_(schedule_.row_repeats * plan.channel_count),
        copy_count_(schedule_.row_repeats * schedule_.slice_count) {}

  // Returns whether a filter ruled out the FFT, so that slower direct sums ran.
  bool run() const {
    const Index taps = plan_.tap_count, repeats = schedule_.row_repeats;
    const Buffer<T> copies((repeats > 1) * series_count_ * (taps + 1));
    T* k = repeat_parameter(args_.k, taps, copies.get_part());
    T* bias =
        repeat_parameter(args_.bias, 1, copies.get_part() + (repeats > 1) * series_count_ * taps);

    const bool has_partials = args_.is_backward && copy_count_ > 1;
    const Index partial_count = has_partials * copy_count_ * plan_.channel_count;
    const Buffer<T> partials(partial_count * (taps + 1));
    T* dk = has_partials && args_.dk ? partials.get_part() : static_cast<T*>(args_.dk);
    T* dbias = has_partials && args_.dbias ? partials.get_part() + partial_count * taps
                                           : static_cast<T*>(args_.dbias);

    const Index task_count = schedule_.group_count * schedule_.slice_count;
    const int thread_count = std::min<Index>(schedule_.thread_count, task_count);
    const bool is_fft = schedule_.route == ConvRoute::fft;
    const Buffer<Vec<T>> scratch(
        std::max(is_fft * FftConv<T>::get_scratch_size(plan_, args_.is_backward),
                 DirectConv<T>::get_scratch_size(plan_)),
        thread_count);
    const Index series_bytes = plan_.length * get_element_bytes(plan_.dtype);
    prefault_pages(args_.result.data, args_.row_count * plan_.channel_count * series_bytes,
                   thread_count);

    std::atomic<bool> has_fallen_back = false;
    const Index blocks = ceil_div(args_.row_count, repeats) * plan_.block_count;
    parallel_for(task_count, thread_count, [&](Index index, int thread_index) {
      const Index first = index % schedule_.group_count * W, slice = index / schedule_.group_count;
      const Index partial = slice * series_count_ + first;
      const ConvTask<T> task{plan_,
                             args_,
                             schedule_,
                             first,
                             std::min<Index>(W, series_count_ - first),
                             blocks * slice / schedule_.slice_count,
                             blocks * (slice + 1) / schedule_.slice_count,
                             k + first * taps,
                             bias ? bias + first : nullptr,
                             dk ? dk + partial * taps : nullptr,
                             dbias ? dbias + partial : nullptr};
      if (is_fft) {
        FftConv<T> route(task, scratch.get_part(thread_index));
        if (route.transform_filters()) return run_route(route);
        has_fallen_back = true;
      }
      run_route(DirectConv<T>(task, scratch.get_part(thread_index)));
    });
    if (has_partials) {
      sum_partials(dk, plan_.channel_count * taps, args_.dk);
      sum_partials(dbias, plan_.channel_count, args_.dbias);
    }
    return has_fallen_back;
  }

 private:
  bool can_merge_rows(const ConvTensor& tensor) const {
    return !tensor.data || tensor.strides[0] == plan_.channel_count * tensor.strides[1];
  }

  template <class Route>
  void run_route(const Route& route) const {
    args_.is_backward ? route.run_backward() : route.run_forward();
  }

  // A parameter [channels, length] for the series of a merged row.
  T* repeat_parameter(void* parameter, Index length, T* copy) const {
    T* values = static_cast<T*>(parameter);
    if (!values || schedule_.row_repeats == 1) return values;
    for (Index i = 0; i < schedule_.row_repeats; i++) {
      std::copy_n(values, plan_.channel_count * length, copy + i * plan_.channel_count * length);
    }
    return copy;
  }

  void sum_partials(const T* partials, Index count, void* gradient) const {
    constexpr Index kChunk = 512;
    if (!gradient) return;
    const int thread_count = choose_thread_count(count * copy_count_, schedule_.thread_count);
    parallel_for(ceil_div(count, kChunk), thread_count, [&](Index chunk, int) {
      const Index first = chunk * kChunk, length = std::min(kChunk, count - first);
      double sums[kChunk] = {};
      for (Index copy = 0; copy < copy_count_; copy++) {
        LK_SIMD() for (Index i = 0; i < length; i++) sums[i] += partials[copy * count + first + i];
      }
      std::copy_n(sums, length, static_cast<T*>(gradient) + first);
    });
  }

  const ConvPlan& plan_;
  const ConvArgs& args_;
  const ConvSchedule schedule_;
  const Index series_count_, copy_count_;  // of a merged row; of each partial gradient
};

}  // namespace lk::LK_ISA
