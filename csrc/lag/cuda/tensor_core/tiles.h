// 16 x 16 matrices of float16 in a warp's registers, and their arithmetic.
//
// A tile has the layout of mma.sync's A operand, which is that of two accumulators too, so a
// product feeds the next with no transpose. Row and column s of the fragment stand for index
// 2 (s % 8) + s / 8, so that a lane holds two neighbouring rows.
#pragma once

#include "cuda/thread_block.h"
#include "fft/butterfly.h"

namespace lk::gpu {

// A lane's elements are numbered 2 * register + half.
constexpr int kTileElements = 8;
LK_HOST_DEVICE int get_tile_row(int element) { return get_lane_index() / 4 * 2 + element / 2 % 2; }
LK_HOST_DEVICE int get_tile_column(int element) {
  return get_lane_index() % 4 * 4 + element % 2 * 2 + element / 4;
}

struct alignas(16) Tile {
  Half2 registers[4];

  template <class F>
  static LK_HOST_DEVICE Tile generate_registers(F get_register) {
    return {{get_register(0), get_register(1), get_register(2), get_register(3)}};
  }

  template <class F>
  static LK_HOST_DEVICE Tile from_floats(F get_element) {
    return generate_registers([&](int r) {
      return Half2{Float16::pack_pair(get_element(2 * r), get_element(2 * r + 1))};
    });
  }

  static LK_HOST_DEVICE Tile from_bits(uint4 bits) {
    return {{{bits.x}, {bits.y}, {bits.z}, {bits.w}}};
  }

  LK_HOST_DEVICE float get_element(int element) const {
    const float2 pair = Float16::unpack_pair(registers[element / 2].bits);
    return element % 2 ? pair.y : pair.x;
  }

  // The B operand takes registers (0, 2) and (1, 3) as adjacent pairs. A tile in memory that will
  // be one is stored and loaded through this, or the compiler copies its registers.
  LK_HOST_DEVICE Tile swap_middle() const {
    return {{registers[0], registers[2], registers[1], registers[3]}};
  }
};

// In memory a tile is 32 of these, one for each lane.
constexpr int kTileWords = 32;

LK_HOST_DEVICE Tile load_tile(const uint4* tiles, Index index) {
  return Tile::from_bits(tiles[index * kTileWords + get_lane_index()]);
}

LK_HOST_DEVICE void store_tile(uint4* tiles, Index index, Tile tile) {
  const Half2* r = tile.registers;
  tiles[index * kTileWords + get_lane_index()] = {r[0].bits, r[1].bits, r[2].bits, r[3].bits};
}

LK_HOST_DEVICE Half2 broadcast_half(float value) { return {Float16::pack_pair(value, value)}; }

LK_HOST_DEVICE Tile broadcast_tile(Half2 value) { return {{value, value, value, value}}; }

LK_HOST_DEVICE Tile operator+(Tile a, Tile b) {
  return Tile::generate_registers([&](int r) { return a.registers[r] + b.registers[r]; });
}
LK_HOST_DEVICE Tile operator-(Tile a, Tile b) {
  return Tile::generate_registers([&](int r) { return a.registers[r] - b.registers[r]; });
}
LK_HOST_DEVICE Tile operator-(Tile a) {
  return Tile::generate_registers([&](int r) { return -a.registers[r]; });
}
LK_HOST_DEVICE Tile operator*(Tile a, Tile b) {
  return Tile::generate_registers([&](int r) { return a.registers[r] * b.registers[r]; });
}
LK_HOST_DEVICE Tile operator*(Tile a, Half2 b) { return a * broadcast_tile(b); }
LK_HOST_DEVICE Tile operator*(Tile a, float b) { return a * broadcast_half(b); }

LK_HOST_DEVICE Tile multiply_add(Tile a, Tile b, Tile c) {
  return Tile::generate_registers(
      [&](int r) { return multiply_add(a.registers[r], b.registers[r], c.registers[r]); });
}

// a * transpose(b) + c, as matrices.
LK_HOST_DEVICE Tile multiply_matrices(Tile a, Tile b, Tile c = {}) {
  LK_UNROLL for (int n = 0; n < 2; n++) {
    run_mma(a.registers, b.registers[n], b.registers[2 + n], c.registers[2 * n],
            c.registers[2 * n + 1]);
  }
  return c;
}

using ComplexTile = Complex<Tile>;

// Elementwise a * b, or a * conj(b).
template <bool Conjugate>
LK_HOST_DEVICE ComplexTile multiply_complex(ComplexTile a, ComplexTile b) {
  if (Conjugate)
    return {multiply_add(a.re, b.re, a.im * b.im), multiply_add(a.im, b.re, -(a.re * b.im))};
  return {multiply_add(a.re, b.re, -(a.im * b.im)), multiply_add(a.im, b.re, a.re * b.im)};
}

// Complex tile i is tiles 2i and 2i + 1.
LK_HOST_DEVICE ComplexTile load_complex(const uint4* tiles, int index) {
  return {load_tile(tiles, 2 * index), load_tile(tiles, 2 * index + 1)};
}

LK_HOST_DEVICE void store_complex(uint4* tiles, int index, ComplexTile tile) {
  store_tile(tiles, 2 * index, tile.re);
  store_tile(tiles, 2 * index + 1, tile.im);
}

// The scale of a float16 sum whose terms each have their own: the largest so far.
struct RunningExponent {
  int value = -1000;

  // Returns the factor for a term in units of 2^exponent. If that is the new largest, it first
  // calls rescale(factor) for the sum.
  template <class Rescale>
  LK_HOST_DEVICE Half2 align_term(int exponent, Rescale rescale) {
    if (exponent > value) {
      rescale(get_power(value - exponent));
      value = exponent;
    }
    return get_power(exponent - value);
  }

 private:
  static LK_HOST_DEVICE Half2 get_power(int exponent) {
    return broadcast_half(__int_as_float((std::max(exponent, -30) + 127) << 23));
  }
};

// 2^exponent as two factors, since it can exceed float32's range where a result does not.
struct PowerOfTwo {
  float first, second;

  LK_HOST_DEVICE explicit PowerOfTwo(int exponent) {
    exponent = std::max(-252, std::min(exponent, 254));
    first = __int_as_float((exponent / 2 + 127) << 23);
    second = __int_as_float((exponent - exponent / 2 + 127) << 23);
  }

  LK_HOST_DEVICE float scale_value(float value) const { return value * first * second; }
};

}  // namespace lk::gpu
