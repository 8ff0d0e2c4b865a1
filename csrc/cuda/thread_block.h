// A CUDA thread block as a thread group (see common/thread_group.h).
#pragma once

#include "common/thread_group.h"
#include "cuda/intrinsics.h"

namespace lk {

LK_HOST_DEVICE int get_lane_index() { return threadIdx.x & 31; }
LK_HOST_DEVICE int get_warp_index() { return threadIdx.x >> 5; }

// Returns the reduction of all lanes' values in every lane.
template <class T, class Combine>
LK_HOST_DEVICE T reduce_warp(T value, Combine combine) {
  LK_UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

struct ThreadBlock {
  static LK_HOST_DEVICE int get_thread_index() { return threadIdx.x; }
  static LK_HOST_DEVICE int get_thread_count() { return blockDim.x; }
  static LK_HOST_DEVICE void synchronize() { __syncthreads(); }

  // Replaces each of `values` by its reduction over all threads.
  template <class T, int Count, class Combine>
  static LK_HOST_DEVICE void all_reduce(T (&values)[Count], Combine combine) {
    __shared__ T warp_values[32][Count];
    LK_UNROLL for (int i = 0; i < Count; i++) {
      values[i] = reduce_warp(values[i], combine);
      if (get_lane_index() == 0) warp_values[get_warp_index()][i] = values[i];
    }
    synchronize();
    LK_UNROLL for (int i = 0; i < Count; i++) values[i] = warp_values[0][i];
    for (int warp = 1; warp < get_thread_count() / 32; warp++) {
      LK_UNROLL for (int i = 0; i < Count; i++) values[i] =
          combine(values[i], warp_values[warp][i]);
    }
    synchronize();
  }
};

// Calls f(task) for this block's tasks. A barrier lets each reuse the shared memory.
template <class F>
LK_HOST_DEVICE void for_each_task(Index task_count, F f) {
  LK_NO_UNROLL for (Index task = blockIdx.x; task < task_count; task += gridDim.x) {
    f(task);
    ThreadBlock::synchronize();
  }
}

}  // namespace lk
