// The dropout mask of lagkernels/ops/common/dropout.py for one row, a vector at a time.
#pragma once

#include "cpu/simd.h"

namespace lk::LK_ISA {

template <class T>
class DropoutMask {
 public:
  // Consecutive lanes hold elements `lane_stride` apart in the row.
  DropoutMask(const Dropout& dropout, Index row, Index lane_stride)
      : threshold_(dropout.threshold), keep_scale_(T(dropout.keep_scale)) {
    const uint64_t seed = dropout.seed ? *dropout.seed : 0;
    const uint32_t key =
        hash_uint32(hash_uint32(uint32_t(row ^ seed)) + uint32_t((row >> 32) + (seed >> 32)));
    LK_UNROLL for (int i = 0; i < kLanes<T>; i++) counters_[i] = i;
    counters_ = key + counters_ * (uint32_t(lane_stride) * kCounterIncrement);
  }

  // `keep_scale` or 0 in each lane. Lane 0 is the element at `index`.
  LK_INLINE Vec<T> operator()(Index index) const {
    const auto keep_mask =
        Signed(hash_uint32(counters_ + uint32_t(index) * kCounterIncrement) >> 8) >= threshold_;
    return __builtin_convertvector(keep_mask, decltype(Vec<T>{} < 0))
               ? broadcast_scalar(keep_scale_)
               : Vec<T>{};
  }

 private:
  using Unsigned = typename VectorOf<uint32_t, kLanes<T>>::type;
  using Signed = typename VectorOf<int32_t, kLanes<T>>::type;
  static constexpr uint32_t kCounterIncrement = 0x61c88647;

  template <class Word>
  static LK_INLINE Word hash_uint32(Word word) {
    word = (word ^ word >> 16) * 0x21f0aaadu;
    return (word ^ word >> 15) * 0x735a2d97u;
  }

  Unsigned counters_{};
  int32_t threshold_;
  T keep_scale_;
};

}  // namespace lk::LK_ISA
