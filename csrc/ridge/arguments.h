// The arguments of the ridge kernels.
#pragma once

#include "common/types.h"

namespace lk {

struct RidgeSizes {
  Index gram_count, penalty_count;
  int feature_count;
  Index target_count;
  bool has_alphas_per_gram;  // alphas is [grams, penalties], not [penalties]
  Dtype dtype;               // float32 or float64

  constexpr Index get_system_count() const { return gram_count * penalty_count; }
};

// All tensors are contiguous. Backward has no gram or alphas: it reads the factors, and solves for
// an rhs [grams, penalties, F, H].
struct RidgeArgs : RidgeSizes {
  void *gram, *rhs, *alphas;
  void* out;              // [grams, penalties, F, H], or null
  void* interleaved_out;  // the same values as [grams, F, penalties, H], or null
  void* factors;          // for each system the rows of U from the diagonal on, or null
};

// The CPU's unit of work per system: a SIMD lane, a thread, or all threads.
enum class RidgeRoute { lanes, blocked, together };

}  // namespace lk
