// A causal convolution by direct sums, with vectors along time. It serves short filters, and those
// for which the FFT would be inaccurate.
#pragma once

#include "conv/cpu/task.h"

namespace lk::LK_ISA {

template <class T>
class DirectConv {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;
  static constexpr int kRunVectors = 4;  // sums in registers
  static constexpr Index kRun = kRunVectors * W, kSegment = 1024, kTapsPerSum = 256;

  static Index get_stride(const ConvPlan& plan) {
    return get_padded_stride<T>(std::min(kSegment, plan.length) + plan.tap_count + kRun);
  }

 public:
  // In vectors.
  static Index get_scratch_size(const ConvPlan& plan) { return 2 * get_stride(plan); }

  DirectConv(const ConvTask<T>& task, V* scratch)
      : task_(task),
        tap_count_(task.plan.tap_count),
        input_{reinterpret_cast<T*>(scratch), get_stride(task.plan)},
        output_(input_.get_submatrix(W, 0)) {}

  void run_forward() const {
    for_each_segment([&](Index row, Index start, Index end) {
      const Index history = tap_count_ - 1;
      load_padded(task_.args.x, row, start - history, end, input_);
      const Index tap_count = std::min(tap_count_, end);
      store_filtered<-1>(row, start, end, input_.get_submatrix(0, history), tap_count, task_.bias);
    });
  }

  void run_backward() const {
    if (task_.dk) fill_zeros(task_.dk, task_.series_count * tap_count_);
    if (task_.dbias) fill_zeros(task_.dbias, task_.series_count);
    for_each_segment([&](Index row, Index start, Index end) {
      const Index tap_count = std::min(tap_count_, task_.plan.length - start);
      load_padded(task_.args.grad, row, start, end + tap_count - 1, input_);
      if (task_.args.result.data) store_filtered<1>(row, start, end, input_, tap_count, nullptr);
      if (task_.dk) load_padded(task_.args.x, row, start, end, output_);
      for (Index i = 0; i < task_.count_series(row); i++) {
        const T *grad = input_.get_pointer(i, 0), *x = output_.get_pointer(i, 0);
        if (task_.dbias) {
          task_.dbias[i] += sum_terms(end - start, [=](Index t) { return load_vector(grad + t); });
        }
        for (Index s = 0; task_.dk && s < tap_count; s++) {
          task_.dk[i * tap_count_ + s] += sum_terms(
              end - start, [=](Index t) { return load_vector(grad + s + t) * load_vector(x + t); });
        }
      }
    });
  }

 private:
  // Joins the task's blocks within a row, and divides them into segments that fit the cache.
  template <class F>
  void for_each_segment(F f) const {
    const ConvPlan& plan = task_.plan;
    const auto get_position = [&](Index block) {
      return block / plan.block_count * plan.length + block % plan.block_count * plan.block_length;
    };
    const Index last = get_position(task_.end_block);
    for (Index position = get_position(task_.first_block); position < last;) {
      const Index row = position / plan.length, start = position % plan.length;
      const Index count = std::min({kSegment, plan.length - start, last - position});
      if (task_.count_series(row) > 0) f(row, start, start + count);
      position += count;
    }
  }

  // Steps [start, end), with zeros outside the series and for a run past the end.
  void load_padded(const ConvTensor& tensor, Index row, Index start, Index end,
                   MatrixView<T> destination) const {
    const Index first = std::max<Index>(start, 0), last = std::min(end, task_.plan.length);
    const TensorRows rows = task_.get_rows(tensor, row, first, last);
    copy_rows(rows, destination.get_submatrix(0, first - start));
    for (Index i = 0; i < rows.count; i++) {
      if (first > start) fill_zeros(destination.get_pointer(i, 0), first - start);
      fill_zeros(destination.get_pointer(i, last - start), end - last + kRun);
    }
  }

  // result[t] = bias + sum over s of k[s] * source[t + Direction * s].
  template <int Direction>
  void store_filtered(Index row, Index start, Index end, MatrixView<T> source, Index tap_count,
                      const T* bias) const {
    const TensorRows rows = task_.get_rows(task_.args.result, row, start, end);
    const bool is_in_place = rows.dtype == kDtype<T> && rows.length % kRun == 0;
    const MatrixView<T> destination = is_in_place ? view_or_copy(rows, output_) : output_;
    for (Index i = 0; i < rows.count; i++) {
      const T *k = task_.k + i * tap_count_, *input = source.get_pointer(i, 0);
      T* output = destination.get_pointer(i, 0);
      for (Index first = 0; first < tap_count; first += kTapsPerSum) {
        const Index last = std::min(first + kTapsPerSum, tap_count);
        const V offset = broadcast_scalar<T>(bias ? bias[i] : 0);
        for (Index t = 0; t < rows.length; t += kRun) {
          V sums[kRunVectors] = {};
          for (Index s = first; s < last; s++) {
            LK_UNROLL for (int v = 0; v < kRunVectors; v++) {
              sums[v] += k[s] * load_vector(input + t + v * W + Direction * s);
            }
          }
          LK_UNROLL for (int v = 0; v < kRunVectors; v++) {
            T* address = output + t + v * W;
            store_vector(address, sums[v] + (first ? load_vector(address) : offset));
          }
        }
      }
    }
    store_rows(destination, rows);
  }

  // The sum of the first `count` values of the vectors get(0), get(W), ...
  template <class Get>
  static LK_INLINE T sum_terms(Index count, Get get) {
    V sums[kRunVectors] = {}, lanes;
    LK_UNROLL for (int i = 0; i < W; i++) lanes[i] = i;
    Index t = 0;
    for (; t + kRun <= count; t += kRun) {
      LK_UNROLL for (int v = 0; v < kRunVectors; v++) sums[v] += get(t + v * W);
    }
    for (; t < count; t += W) sums[0] += lanes < T(count - t) ? get(t) : V{};
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  const ConvTask<T>& task_;
  const Index tap_count_;
  const MatrixView<T> input_, output_;
};

}  // namespace lk::LK_ISA
