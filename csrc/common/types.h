// Types, macros and scalar functions that all kernels share.
#pragma once

#ifdef __CUDACC_RTC__
#include "cuda/std_subset.h"
#else
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#endif

#define LK_INLINE inline __attribute__((always_inline))
#define LK_LAMBDA __attribute__((always_inline))
// LK_HOST_DEVICE marks a function that the host compiler or NVRTC may compile.
#ifdef __CUDACC__
#define LK_HOST_DEVICE __device__ __forceinline__
#define LK_UNROLL _Pragma("unroll")
#define LK_NO_UNROLL _Pragma("unroll 1")
#define LK_SIMD(clauses)
#else
#define LK_HOST_DEVICE LK_INLINE
#define LK_PRAGMA(text) _Pragma(#text)
#define LK_SIMD(clauses) LK_PRAGMA(omp simd clauses)
#define LK_UNROLL _Pragma("GCC unroll 32")
#define LK_NO_UNROLL
#endif

namespace lk {

using Index = std::ptrdiff_t;

constexpr Index kCacheLineBytes = 64;

template <int N>
using Constant = std::integral_constant<int, N>;

enum class Activation { none, gelu, relu };

// See lagkernels/ops/common/dropout.py.
struct Dropout {
  const int64_t* seed;  // null if nothing is dropped
  int32_t threshold;
  double keep_scale;
};

// The storage type of a tensor. Kernels compute in double for float64, and otherwise in float.
enum class Dtype { float32, float64, float16, bfloat16 };

constexpr Index get_element_bytes(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class To, class From>
LK_HOST_DEVICE To cast_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// Backpropagates through an activation. As in torch, slope 0 gives 0 for an infinite gradient too.
template <class V>
LK_HOST_DEVICE V apply_slope(V gradient, V slope) {
  return slope == 0 ? V{} : gradient * slope;
}

}  // namespace lk
