// Vector loads and stores for each dtype. Stores round to nearest even.
#pragma once

#include "cpu/simd.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace lk::LK_ISA {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using HalfWords = VectorOf<uint16_t, kLanes<float>>::type;

LK_INLINE Vec<float> load_vector(const float* source) { return load_unaligned<Vec<float>>(source); }
LK_INLINE Vec<double> load_vector(const double* source) {
  return load_unaligned<Vec<double>>(source);
}
LK_INLINE void store_vector(float* destination, Vec<float> value) {
  store_unaligned(destination, value);
}
LK_INLINE void store_vector(double* destination, Vec<double> value) {
  store_unaligned(destination, value);
}

LK_INLINE Words load_widened(const void* source) {
#if defined(__F16C__) && LK_VECTOR_BYTES == 32
  return Words(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(source)));  // GCC 12 would split it
#else
  return __builtin_convertvector(load_unaligned<HalfWords>(source), Words);
#endif
}

LK_INLINE void store_narrowed(void* destination, Words words) {
  store_unaligned(destination, __builtin_convertvector(words, HalfWords));
}

LK_INLINE Floats load_vector(const BFloat16* source) { return Floats(load_widened(source) << 16); }

LK_INLINE void store_vector(BFloat16* destination, Floats value) {
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_narrowed(destination, value == value ? rounded : Words{} + 0x7fc0);
}

#if defined(__AVX512F__)

LK_INLINE Floats load_vector(const Float16* source) {
  return _mm512_maskz_cvtph_ps(0xffff, load_unaligned<__m256i>(source));
}
LK_INLINE void store_vector(Float16* destination, Floats value) {
  store_unaligned(destination, _mm512_maskz_cvtps_ph(0xffff, value, 0));
}

#elif defined(__F16C__) && LK_VECTOR_BYTES == 32

LK_INLINE Floats load_vector(const Float16* source) {
  return _mm256_cvtph_ps(load_unaligned<__m128i>(source));
}
LK_INLINE void store_vector(Float16* destination, Floats value) {
  store_unaligned(destination, _mm256_cvtps_ph(value, 0));
}

#else

LK_INLINE Floats load_vector(const Float16* source) {
  const Words half = load_widened(source), magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23), nonfinite = magnitude << 13 | 0x7f800000;
  // With the exponent of 0.5, a float's mantissa has units of 2^-24, as a subnormal float16 has.
  const Words subnormal = Words(Floats(magnitude | 0x3f000000) - 0.5f);
  return Floats((magnitude < 0x400    ? subnormal
                 : magnitude < 0x7c00 ? normal
                                      : nonfinite) |
                half >> 15 << 31);
}

LK_INLINE void store_vector(Float16* destination, Floats value) {
  const Words bits = Words(value), magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  const Words nonfinite = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = magnitude < (113 << 23)   ? subnormal
                     : magnitude < (143 << 23) ? normal
                                               : nonfinite;
  store_narrowed(destination, half | bits >> 31 << 15);
}

#endif

// Loads the first `count` lanes from elements `stride` apart, and zeroes the other lanes.
template <class Element>
LK_INLINE auto gather_lanes(const Element* source, Index stride, Index count) {
  if constexpr (std::is_floating_point_v<Element>) {
    Vec<Element> value{};
    LK_UNROLL for (int i = 0; i < kLanes<Element>; i++) {
      if (i >= count) break;
      value[i] = source[i * stride];
    }
    return value;
  } else {
    HalfWords bits{};
    LK_UNROLL for (int i = 0; i < kLanes<float>; i++) {
      if (i >= count) break;
      bits[i] = source[i * stride].bits;
    }
    return load_vector(reinterpret_cast<const Element*>(&bits));
  }
}

// Stores the first `count` lanes to elements `stride` apart.
template <class Element, class V>
LK_INLINE void scatter_lanes(Element* destination, Index stride, Index count, V value) {
  Element values[kLanesOf<V>];
  store_vector(values, value);
  LK_UNROLL for (int i = 0; i < kLanesOf<V>; i++) {
    if (i >= count) break;
    destination[i * stride] = values[i];
  }
}

// Calls f with `data` cast to a pointer to `dtype`. T is the compute type.
template <class T, class F>
LK_INLINE void dispatch_dtype(Dtype dtype, void* data, F f) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::float16) return f(static_cast<Float16*>(data));
    if (dtype == Dtype::bfloat16) return f(static_cast<BFloat16*>(data));
  }
  f(static_cast<T*>(data));
}

}  // namespace lk::LK_ISA
