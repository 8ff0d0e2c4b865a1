// The arguments of the mixer's kernels.
#pragma once

#include "common/strided_tensor.h"

namespace lk {

struct MixSizes {
  Index row_count, basis_count, patch_count, width;
  Dtype dtype;  // of the values, the output and their gradients
};

using PatchTensor = StridedTensor<3>;  // [rows, patches, width]

// The logits, the bases and their gradients are contiguous.
struct MixArgs : MixSizes {
  int thread_count;
  bool has_half_parameters;  // the logits, the bases and their gradients
  PatchTensor values;
  void *logits, *bases;
  Dropout dropout;
};

struct MixForwardArgs : MixArgs {
  PatchTensor out;  // contiguous
};

struct MixBackwardArgs : MixArgs {
  PatchTensor grad, dvalues;  // dvalues is contiguous; each gradient is null if not required
  void *dlogits, *dbases;
};

}  // namespace lk
