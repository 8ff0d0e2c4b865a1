// The loads and stores of a group's row, and its conversion to and from tiles.
#pragma once

#include "lag/cuda/tensor_core/transform.h"

namespace lk::gpu {

// A lane's part of a row in float32, in the order of its tiles' elements.
template <int Tiles>
struct RowValues {
  float values[Tiles][kTileElements];

  // Calls f(value, tile, element).
  template <class F>
  LK_HOST_DEVICE void for_each_value(F f) {
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      LK_UNROLL for (int i = 0; i < kTileElements; i++) f(values[j][i], j, i);
    }
  }

  // Divides by the power of two that brings the row's largest magnitude near 1, and returns its
  // exponent.
  template <class Group>
  LK_HOST_DEVICE int normalize_maximum(Group& group) {
    float maximum = 0;
    for_each_value([&](float value, int, int) { maximum = fmaxf(maximum, std::fabs(value)); });
    const int exponent = group.find_max_exponent(__float_as_uint(maximum));
    const float factor = __int_as_float((127 - exponent) << 23);
    for_each_value([&](float& value, int, int) { value *= factor; });
    return exponent;
  }

  // The same for a norm from 16 to 32. A product of two spectra then stays in float16's range,
  // whether the row's values are evenly spread or not.
  template <class Group>
  LK_HOST_DEVICE int normalize_norm(Group& group) {
    const int max_exponent = normalize_maximum(group);
    float squares = 0;
    for_each_value([&](float value, int, int) { squares += value * value; });
    const int squares_exponent = int(__float_as_uint(group.sum_lanes(squares)) >> 23 & 255) - 127;
    const int exponent = (std::max(0, std::min(squares_exponent, 16)) >> 1) - 4;
    const float factor = __int_as_float((127 - exponent) << 23);
    for_each_value([&](float& value, int, int) { value *= factor; });
    return max_exponent + exponent;
  }

  LK_HOST_DEVICE void round_to_tiles(Tile (&tiles)[Tiles]) const {
    LK_UNROLL for (int j = 0; j < Tiles; j++) tiles[j] =
        Tile::from_floats([&](int i) { return values[j][i]; });
  }

  static LK_HOST_DEVICE RowValues from_tiles(const Tile (&tiles)[Tiles], int exponent) {
    const PowerOfTwo power(exponent);
    RowValues row;
    row.for_each_value(
        [&](float& value, int j, int i) { value = power.scale_value(tiles[j].get_element(i)); });
    return row;
  }

  // As float32 tiles in memory: [tiles, lanes, elements].
  static LK_HOST_DEVICE RowValues load_floats(const float* tiles) {
    RowValues row;
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      const float4* source =
          reinterpret_cast<const float4*>(tiles) + (j * 32 + get_lane_index()) * 2;
      LK_UNROLL for (int half = 0; half < 2; half++) {
        const float4 part = source[half];
        float* to = row.values[j] + 4 * half;
        to[0] = part.x, to[1] = part.y, to[2] = part.z, to[3] = part.w;
      }
    }
    return row;
  }

  LK_HOST_DEVICE void store_floats(float* tiles) const {
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      float4* destination = reinterpret_cast<float4*>(tiles) + (j * 32 + get_lane_index()) * 2;
      LK_UNROLL for (int half = 0; half < 2; half++) {
        const float* from = values[j] + 4 * half;
        destination[half] = {from[0], from[1], from[2], from[3]};
      }
    }
  }
};

// The same part as it lies in memory. A word is two neighbouring 16-bit values: elements i and
// i + 2 of a tile, for i = 0, 1, 4 and 5.
template <class Element, int Tiles, int Warps>
struct RowWords {
  using Fft = Transform<Tiles, Warps>;
  uint32_t words[Tiles][4];

  // Positions past the end get 0.
  LK_HOST_DEVICE void load_row(const Element* row, int length) {
    const uint16_t* local_data = reinterpret_cast<const uint16_t*>(row) + Fft::get_position(0, 0);
    const int remaining = length - Fft::get_position(0, 0);
    if (is_aligned(row, length)) {
      for_each_word([&](uint32_t& word, int offset) {
        word = offset < remaining ? *reinterpret_cast<const uint32_t*>(local_data + offset) : 0;
      });
    } else {
      for_each_word([&](uint32_t& word, int offset) {
        word = (offset < remaining ? local_data[offset] : 0) |
               (offset + 1 < remaining ? uint32_t(local_data[offset + 1]) << 16 : 0);
      });
    }
  }

  LK_HOST_DEVICE void store_row(Element* row, int length) {
    uint16_t* local_data = reinterpret_cast<uint16_t*>(row) + Fft::get_position(0, 0);
    const int remaining = length - Fft::get_position(0, 0);
    if (is_aligned(row, length)) {
      for_each_word([&](uint32_t word, int offset) {
        if (offset < remaining) *reinterpret_cast<uint32_t*>(local_data + offset) = word;
      });
    } else {
      for_each_word([&](uint32_t word, int offset) {
        if (offset < remaining) local_data[offset] = word;
        if (offset + 1 < remaining) local_data[offset + 1] = word >> 16;
      });
    }
  }

  static LK_HOST_DEVICE void prefetch_row(const Element* row, int length) {
    const int position = 64 * (threadIdx.x % (32 * Warps));
    if (position < length) prefetch_to_l2(row + position);
  }

  LK_HOST_DEVICE RowValues<Tiles> unpack_row() const {
    RowValues<Tiles> row;
    row.for_each_value([&](float& value, int j, int i) {
      const float2 pair = Element::unpack_pair(words[j][i % 2 * 2 + i / 4]);
      value = i / 2 % 2 ? pair.y : pair.x;
    });
    return row;
  }

  static LK_HOST_DEVICE RowWords pack_row(const RowValues<Tiles>& row) {
    RowWords result;
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      LK_UNROLL for (int w = 0; w < 4; w++) {
        const int i = w / 2 + w % 2 * 4;
        result.words[j][w] = Element::pack_pair(row.values[j][i], row.values[j][i + 2]);
      }
    }
    return result;
  }

 private:
  static LK_HOST_DEVICE bool is_aligned(const Element* row, int length) {
    return (reinterpret_cast<uintptr_t>(row) / 2 | length) % 2 == 0;
  }

  // Calls f(word, its position from the lane's first).
  template <class F>
  LK_HOST_DEVICE void for_each_word(F f) {
    LK_UNROLL for (int w = 0; w < 4; w++) {
      LK_UNROLL for (int j = 0; j < Tiles; j++) f(words[j][w], 16 * Warps * (Tiles * w + j));
    }
  }
};

}  // namespace lk::gpu
