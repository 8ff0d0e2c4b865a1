// A non-owning view of a tensor whose sizes and dtype the kernel already knows.
#pragma once

#include <array>

#include "common/types.h"

namespace lk {

template <int Rank>
struct StridedTensor {
  void* data;
  std::array<Index, Rank> strides;  // in elements

  // Whether the first axis has a smaller stride than the last.
  bool is_transposed() const { return strides[0] < strides[Rank - 1]; }
};

}  // namespace lk
