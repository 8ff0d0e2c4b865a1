// RevIN's standardization, in four passes over each row while it is in the L1 cache.
#include "cpu/elements.h"
#include "cpu/entry_points.h"
#include "cpu/memory.h"

namespace lk::LK_ISA {
namespace {

// The sum of f(x[i]), for an f of a scalar or a vector. Blocks bound the rounding error.
template <class T, class F>
LK_INLINE T sum_row(const T* x, Index length, F f) {
  constexpr Index W = kLanes<T>, kBlockLength = 32 * W;
  double sum = 0;
  Index i = 0;
  while (i + 2 * W <= length) {
    Vec<T> sums[2] = {};
    for (const Index end = std::min(i + kBlockLength, length); i + 2 * W <= end; i += 2 * W)
      sums[0] += f(load_vector(x + i)), sums[1] += f(load_vector(x + i + W));
    sum += sum_lanes(sums[0] + sums[1]);
  }
  for (; i < length; i++) sum += f(x[i]);
  return T(sum);
}

template <class T>
void standardize_rows(const RevinArgs& args, Index first_row, Index end_row) {
  const Index length = args.length;
  const T *x = static_cast<T*>(args.x), eps = T(args.eps);
  T *z = static_cast<T*>(args.z), *means = static_cast<T*>(args.mean),
    *stds = static_cast<T*>(args.std);
  // One loop for each pass lets the reductions of consecutive rows overlap.
  std::fill(means + first_row, means + end_row, T(0));
  // The second pass corrects the first one's rounding, so the mean of a constant row is exact.
  for (int pass = 0; pass < 2; pass++) {
    for (Index row = first_row; row < end_row; row++) {
      const auto center = [mean = means[row]](auto v) LK_LAMBDA { return v - mean; };
      means[row] += sum_row(x + row * length, length, center) / T(length);
    }
  }
  for (Index row = first_row; row < end_row; row++) {
    const T square_sum = sum_row(x + row * length, length, [mean = means[row]](auto v) LK_LAMBDA {
      return (v - mean) * (v - mean);
    });
    stds[row] = std::sqrt(square_sum / T(args.divisor) + eps);
  }
  for (Index row = first_row; row < end_row; row++) {
    const T mean = means[row], inverse_std = 1 / stds[row];
    LK_SIMD()
    for (Index i = row * length; i < (row + 1) * length; i++) z[i] = (x[i] - mean) * inverse_std;
  }
}

}  // namespace

void run_revin(const RevinArgs& args) {
  const Index task_rows = ceil_div(4096, args.length);
  const int thread_count =
      choose_thread_count(args.row_count * (args.length / 2.0 + 30), args.thread_count);
  prefault_pages(args.z, args.row_count * args.length * get_element_bytes(args.dtype),
                 thread_count);
  parallel_for_ranges(ceil_div(args.row_count, task_rows), thread_count, [&](Index task, int) {
    dispatch_compute_type(args.dtype, [&](auto zero) {
      standardize_rows<decltype(zero)>(args, task * task_rows,
                                       std::min((task + 1) * task_rows, args.row_count));
    });
  });
}

}  // namespace lk::LK_ISA
