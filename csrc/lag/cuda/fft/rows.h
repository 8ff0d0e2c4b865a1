// The rows that a thread block transforms together, and their loads and stores.
#pragma once

#include "cuda/intrinsics.h"

namespace lk::gpu {

// A value from each of two rows in float, or from one in double. A point is then 16 bytes, and two
// rows share each address, twiddle and parameter that a thread loads.
template <class T>
struct alignas(8) Lanes {
  static constexpr int kCount = 8 / sizeof(T);
  T values[kCount];

  template <class F>
  static LK_HOST_DEVICE Lanes generate_lanes(F f) {
    if constexpr (kCount == 1) {
      return {{f(0)}};
    } else {
      return {{f(0), f(1)}};
    }
  }

  LK_HOST_DEVICE Lanes operator+(Lanes b) const {
    return generate_lanes([&](int i) { return values[i] + b.values[i]; });
  }
  LK_HOST_DEVICE Lanes operator-(Lanes b) const {
    return generate_lanes([&](int i) { return values[i] - b.values[i]; });
  }
  LK_HOST_DEVICE Lanes operator-() const {
    return generate_lanes([&](int i) { return -values[i]; });
  }
  LK_HOST_DEVICE Lanes operator*(T scale) const {
    return generate_lanes([&](int i) { return values[i] * scale; });
  }

  // total + the sum over the rows of this times b.
  LK_HOST_DEVICE T add_dot(Lanes b, T total) const {
    total += values[0] * b.values[0];
    return kCount == 1 ? total : total + values[kCount - 1] * b.values[kCount - 1];
  }
};

// The offset of one map of a tile's rows in a contiguous tensor [rows, channels, maps, length].
struct TileOffset {
  Index first_row;
  Index row_stride;  // 0 if the tensor ends with the first row
};

// A thread's positions in a row: first + r * Stride, for r < 8.
template <class T, int Stride>
struct StridedPositions {
  using V = Lanes<T>;
  static constexpr int kCount = 8;
  using Values = V[kCount];
  int first, length;

  LK_HOST_DEVICE int operator[](int r) const { return first + r * Stride; }
  LK_HOST_DEVICE bool is_inside(int r) const { return r * Stride < length - first; }

  // `scales` are padded with zeros.
  LK_HOST_DEVICE void apply_scales(const T* scales, Values& values) const {
    LK_UNROLL for (int r = 0; r < kCount; r++) values[r] = values[r] * (scales + first)[r * Stride];
  }

  // Positions past the end get 0.
  template <class Element>
  LK_HOST_DEVICE void load_values(const void* tensor, TileOffset offset, Values& values) const {
    LK_UNROLL for (int i = 0; i < V::kCount; i++) {
      const Element* row = materialize_address(static_cast<const Element*>(tensor) +
                                               offset.first_row + i * offset.row_stride + first);
      LK_UNROLL for (int r = 0; r < kCount; r++) {
        values[r].values[i] = is_inside(r) ? T(row[r * Stride]) : T(0);
      }
    }
  }

  // The first row is stored last, so that without a second row it keeps its own values.
  template <class Element>
  LK_HOST_DEVICE void store_values(void* tensor, TileOffset offset, const Values& values) const {
    LK_UNROLL for (int i = V::kCount - 1; i >= 0; i--) {
      Element* row = materialize_address(static_cast<Element*>(tensor) + offset.first_row +
                                         i * offset.row_stride + first);
      LK_UNROLL for (int r = 0; r < kCount; r++) {
        if (is_inside(r)) row[r * Stride] = values[r].values[i];
      }
    }
  }
};

}  // namespace lk::gpu
