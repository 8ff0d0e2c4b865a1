// The ridge kernel on a GPU: a block for each system, which stays in shared memory throughout.
#pragma once

#include "cuda/thread_block.h"
#include "ridge/task.h"

namespace lk::gpu {

template <class T>
struct RidgeKernel {
  static constexpr int kMaxThreads = 192, kMinBlocks = 2;

  // lagkernels/ops/ridge/cuda.py packs this.
  struct Arguments {
    void *gram, *rhs, *alphas, *out, *interleaved_out, *factors;
    Index gram_count, penalty_count, feature_count, target_count, has_alphas_per_gram, column_count;
  };
  const Arguments& arguments;

  LK_HOST_DEVICE void run() const {
    const Arguments& a = arguments;
    const RidgeSizes sizes{a.gram_count,
                           a.penalty_count,
                           int(a.feature_count),
                           a.target_count,
                           a.has_alphas_per_gram != 0,
                           {}};
    const RidgeArgs args{sizes, a.gram, a.rhs, a.alphas, a.out, a.interleaved_out, a.factors};
    for_each_task(args.get_system_count(), [&](Index system) {
      RidgeTask<ScalarTraits<T>>(args, system, get_shared_memory<T>(), a.column_count)
          .run(ThreadBlock{});
    });
  }
};

}  // namespace lk::gpu
