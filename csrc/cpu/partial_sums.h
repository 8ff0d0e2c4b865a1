// Deterministic parallel sums over rows, for gradients.
//
// Each slice of the rows has its own partial sums, and they are reduced in a fixed order, so the
// result does not depend on which thread ran which slice.
#pragma once

#include <numeric>

#include "cpu/memory.h"

namespace lk::LK_ISA {

// The number of tasks per channel that gives every thread about the same work.
inline Index get_tasks_per_channel(Index channel_count, Index thread_count) {
  if (channel_count >= 4 * thread_count) return 1;
  return thread_count / std::gcd(channel_count, thread_count);
}

// The number of row slices per channel, a multiple of the `min_slices` that occupy all threads.
// Extra slices balance the load but add overhead, so each must have `min_slice_rows`.
inline Index choose_slice_count(Index row_count, Index min_slices, Index min_slice_rows,
                                Index channel_count, Index thread_count) {
  const Index max_factor = thread_count == 1 || channel_count >= 4 * thread_count ? 1 : 4;
  return min_slices * std::clamp<Index>(row_count / (min_slices * min_slice_rows), 1, max_factor);
}

template <class Total, class T>
LK_INLINE void add_array(Total* __restrict totals, const T* terms, Index count) {
  for (Index i = 0; i < count; i++) totals[i] += terms[i];
}

// `slice_count` uninitialized arrays of `size` sums, which are reduced into the first.
template <class T>
class PartialSums {
 public:
  PartialSums(Index size, Index slice_count)
      : size_(size),
        slice_count_(slice_count),
        buffer_(size, slice_count),
        first_slice_(size ? buffer_.get_part(slice_count - 1) : nullptr) {}

  // Uses the output tensor `result` as the first slice. If it is null, the size is 0.
  PartialSums(void* result, Index size, Index slice_count, int thread_count)
      : size_(result ? size : 0),
        slice_count_(slice_count),
        buffer_(size_, slice_count - 1),
        first_slice_(static_cast<T*>(result)) {
    prefault_pages(result, size_ * sizeof(T), thread_count);
  }

  // The sums of `slice` from index `start`, or null if the size is 0.
  T* get_slice(Index slice, Index start = 0) const {
    if (!first_slice_) return nullptr;
    return (slice ? buffer_.get_part(slice - 1) : first_slice_) + start;
  }

  // Returns the totals of `count` sums from `start`. Call it once for each range. It adds pairwise,
  // so that the rounding error grows only with the logarithm of the slice count.
  const T* reduce_range(Index start, Index count) const {
    for (Index distance = 1; distance < slice_count_; distance *= 2) {
      for (Index i = 0; i + distance < slice_count_; i += 2 * distance) {
        add_array(get_slice(i, start), get_slice(i + distance, start), count);
      }
    }
    return get_slice(0, start);
  }

  const T* reduce_all() const { return reduce_range(0, size_); }

 private:
  Index size_, slice_count_;
  Buffer<T> buffer_;
  T* first_slice_;
};

}  // namespace lk::LK_ISA
