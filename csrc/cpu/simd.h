// SIMD vectors as compiler vector types. A source file that includes this is compiled once per
// instruction set, with the namespace LK_ISA and the vector size LK_VECTOR_BYTES.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/types.h"

namespace lk::LK_ISA {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T>
constexpr int kLanes = LK_VECTOR_BYTES / sizeof(T);

template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;

template <class V>
using Scalar = std::decay_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Scalar<V>);

// Subtracting zero is exact, so this compiles to a plain broadcast; adding it would not.
template <class T>
LK_INLINE Vec<T> broadcast_scalar(T value) {
  return value - Vec<T>{};
}

template <class To>
LK_INLINE To load_unaligned(const void* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class From>
LK_INLINE void store_unaligned(void* destination, From value) {
  std::memcpy(destination, &value, sizeof value);
}

// Lane i of the result is lane LaneMap::get_source_lane(i) of the concatenation of a and b.
template <class LaneMap, class V, int... I>
LK_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, LaneMap::get_source_lane(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){LaneMap::get_source_lane(I)...});
#endif
}

template <class V>
struct ReversedLanes {
  static constexpr int get_source_lane(int i) { return kLanesOf<V> - 1 - i; }
};

template <class V>
LK_INLINE V reverse_lanes(V v) {
  return shuffle_lanes<ReversedLanes<V>>(v, v, std::make_integer_sequence<int, kLanesOf<V>>{});
}

// One stage of a transpose. Within 128 bits it interleaves lanes, and above that it exchanges
// blocks of Span lanes, because each of those is one instruction everywhere.
template <class V, int Span, int Half>
struct TransposeStage {
  static constexpr int get_source_lane(int i) {
    constexpr int width = kLanesOf<V>, block = 16 / sizeof(Scalar<V>);
    if (Span < block) return i / block * block + Half * block / 2 + i % block / 2 + i % 2 * width;
    return (i & ~Span) + Half * Span + (i & Span ? width : 0);
  }
};

template <int Span, class V>
LK_INLINE void exchange_lanes(V& a, V& b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanesOf<V>>{};
  const V low = shuffle_lanes<TransposeStage<V, Span, 0>>(a, b, lanes);
  b = shuffle_lanes<TransposeStage<V, Span, 1>>(a, b, lanes);
  a = low;
}

// The stages exchange vectors that are 2, 1, 4 and 8 apart (floats), or 1, 2 and 4 (doubles).
template <class V>
constexpr int get_stage_span(int stage) {
  return sizeof(Scalar<V>) == 4 && stage < 2 ? 2 - stage : 1 << stage;
}

template <class V, int Stage = 0>
LK_INLINE void transpose_vectors(V (&v)[kLanesOf<V>]) {
  if constexpr (1 << Stage < kLanesOf<V>) {
    constexpr int span = get_stage_span<V>(Stage);
    LK_UNROLL for (int i = 0; i < kLanesOf<V>; i++) {
      if (!(i & span)) exchange_lanes<span>(v[i], v[i + span]);
    }
    transpose_vectors<V, Stage + 1>(v);
  }
}

template <class V>
LK_INLINE Scalar<V> sum_lanes(V v) {
  if constexpr (sizeof(V) > 16) {
    using Half = typename VectorOf<Scalar<V>, kLanesOf<V> / 2>::type;
    return sum_lanes(load_unaligned<Half>(&v) +
                     load_unaligned<Half>(reinterpret_cast<char*>(&v) + sizeof(Half)));
  } else if constexpr (kLanesOf<V> == 4) {
    return (v[0] + v[2]) + (v[1] + v[3]);
  } else {
    return v[0] + v[1];
  }
}

// Lane i of the result is the sum of the lanes of v[i]: a transpose that adds at each stage.
template <class V, int Stage = 0, int ReducedSpans = 0>
LK_INLINE V sum_lanes_of_each(V (&v)[kLanesOf<V>]) {
  if constexpr (1 << Stage < kLanesOf<V>) {
    constexpr int span = get_stage_span<V>(Stage);
    LK_UNROLL for (int i = 0; i < kLanesOf<V>; i++) {
      if (i & (ReducedSpans | span)) continue;
      exchange_lanes<span>(v[i], v[i + span]);
      v[i] += v[i + span];
    }
    return sum_lanes_of_each<V, Stage + 1, ReducedSpans | span>(v);
  } else {
    return v[0];
  }
}

}  // namespace lk::LK_ISA
