// A unitary FFT of one real row on tensor cores, modulo z^N - i (see fft/plan.h), in float16.
//
// N = 16 C 16, and the row has at most N values. A group of Warps warps holds it in C = Warps *
// Tiles tiles. Value 16 (C b + c) + p is element [p, b] of tile c, and bin f + 16 g + 16 C q is
// element [f, q] of tile g. The passes are, in order:
//
//   outer    b -> f   a matrix product
//   middle   c -> g   butterflies between tiles and, through shared memory, between warps
//   inner    p -> q   twiddles, and a matrix product
#pragma once

#include "lag/cuda/tensor_core/tiles.h"

namespace lk::gpu {

// The warps that hold one row. A block has a whole number of groups.
template <int Warps>
struct WarpGroup {
  int parity = 0;  // alternates between two buffers, so that an exchange needs one barrier

  static LK_HOST_DEVICE int get_index() { return get_warp_index() / Warps; }
  static LK_HOST_DEVICE int get_count() { return blockDim.x / (32 * Warps); }
  static LK_HOST_DEVICE int get_warp_rank() { return get_warp_index() % Warps; }
  static LK_HOST_DEVICE void synchronize() {
    if constexpr (Warps > 1) sync_threads(1 + get_index(), 32 * Warps);
  }

  // Gives every thread the combination of all warps' values. Each warp's lanes pass one value.
  template <class T, class Combine>
  LK_HOST_DEVICE T all_reduce(T value, Combine combine) {
    if constexpr (Warps > 1) {
      __shared__ T warp_values[2][8];
      T* values = warp_values[parity ^= 1] + get_index() * Warps;
      if (get_lane_index() == 0) values[get_warp_rank()] = value;
      synchronize();
      value = values[0];
      LK_UNROLL for (int warp = 1; warp < Warps; warp++) value = combine(value, values[warp]);
    }
    return value;
  }

  LK_HOST_DEVICE float sum_lanes(float value) {
    const auto add = [](float x, float y) { return x + y; };
    return all_reduce(reduce_warp(value, add), add);
  }

  // The exponent of the largest magnitude, given each lane's bits, or 126 for infinity or NaN.
  LK_HOST_DEVICE int find_max_exponent(uint32_t magnitude_bits) {
    const uint32_t bits = all_reduce(__reduce_max_sync(~0u, magnitude_bits),
                                     [](uint32_t x, uint32_t y) { return std::max(x, y); });
    return std::max(-126, std::min(int(bits >> 23) - 127, 126));
  }
};

// Which directions a transform will run in. To serve both with one table of twiddles, it adds a
// phase to each bin, which cancels between the two.
enum class Directions { both, forward, inverse };

template <int Tiles, int Warps>
struct Transform {
  static_assert(Tiles % Warps == 0);
  using Group = WarpGroup<Warps>;
  using Signal = Tile[Tiles];
  using Spectrum = ComplexTile[Tiles];
  static constexpr int kTileCount = Tiles * Warps, kSize = 256 * kTileCount;
  // Of shared memory for each warp. Warps exchange tiles through the second half.
  static constexpr int kSharedWords = 4 * Tiles * kTileWords;

  // The matrices of the outer pass, which hold its twiddles too.
  struct OuterMatrices {
    ComplexTile tiles[Tiles];

    LK_HOST_DEVICE ComplexTile operator()(int j) const { return tiles[j]; }
  };

  // Tile j of a warp is this tile of the row.
  static LK_HOST_DEVICE int get_signal_tile(int j) { return Group::get_warp_rank() + Warps * j; }

  static LK_HOST_DEVICE int get_position(int j, int element) {
    return 16 * (kTileCount * get_tile_column(element) + get_signal_tile(j)) +
           get_tile_row(element);
  }

  template <bool Inverse>
  static LK_HOST_DEVICE OuterMatrices compute_outer() {
    OuterMatrices outer;
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      outer.tiles[j] = compute_phases<64 * kTileCount>(0.25f, [&](int row, int column) {
        const int f = Inverse ? column : row, b = Inverse ? row : column;
        return (4 * f + 1) * (kTileCount * b + get_signal_tile(j));
      });
    }
    return outer;
  }

  // Both directions' matrices in shared memory, for a kernel that has no registers for them.
  struct SharedOuterMatrices {
    static constexpr int kWords = Warps * kSharedWords;
    uint4* local_data;

    // The first group writes them. A block's barrier must follow.
    LK_HOST_DEVICE explicit SharedOuterMatrices(uint4* shared)
        : local_data(shared + Group::get_warp_rank() * kSharedWords) {
      if (Group::get_index() > 0) return;
      const OuterMatrices forward = compute_outer<false>(), inverse = compute_outer<true>();
      LK_UNROLL for (int j = 0; j < Tiles; j++) {
        store_complex(local_data, j, forward(j));
        store_complex(local_data, Tiles + j,
                      {inverse(j).re.swap_middle(), inverse(j).im.swap_middle()});
      }
    }

    // A `get_outer`. With fewer than four tiles it loads now, and otherwise on each use.
    template <bool Inverse>
    LK_HOST_DEVICE auto get_loader() const {
      const auto load_outer_tile = [words = local_data + 2 * Inverse * Tiles * kTileWords +
                                            get_lane_index()](int j) {
        const Tile re = Tile::from_bits(reload_shared(words + 2 * j * kTileWords));
        const Tile im = Tile::from_bits(reload_shared(words + (2 * j + 1) * kTileWords));
        return Inverse ? ComplexTile{re.swap_middle(), im.swap_middle()} : ComplexTile{re, im};
      };
      if constexpr (Tiles < 4) {
        OuterMatrices outer;
        LK_UNROLL for (int j = 0; j < Tiles; j++) outer.tiles[j] = load_outer_tile(j);
        return outer;
      } else {
        return load_outer_tile;
      }
    }
  };

  // With a `gain`, each direction multiplies by gain * sqrt(C).
  LK_HOST_DEVICE Transform(uint4* shared, Directions directions = Directions::both,
                           float gain = 1 / std::sqrt(float(kTileCount)))
      : exchange_(shared + Group::get_index() * Warps * kSharedWords + kSharedWords / 2) {
    LK_UNROLL for (int t = 0; t < Tiles; t++) {
      const int g = Group::get_warp_rank() * (Tiles / Warps) + t / Warps + Tiles * (t % Warps);
      const int row_shift = directions == Directions::inverse ? 0 : 1 + 64 * g;
      const int column_shift = directions == Directions::forward ? 0 : 1 + 64 * g;
      twiddles_[t] = compute_phases<16 * kSize>(gain, [&](int row, int column) {
        return (4 * row + row_shift) * (4 * column + column_shift);
      });
      if constexpr (Warps > 1) {
        const Complex<float> phase = compute_phase<kTileCount>(1, t * Group::get_warp_rank());
        warp_twiddles_[t] = {broadcast_half(phase.re), broadcast_half(phase.im)};
      }
    }
    inner_ = compute_phases<16>(0.25f, [](int row, int column) { return row * column; });
    inner_negated_ = -inner_.im;
    // As the B operand the same matrix needs its registers in another order.
    LK_UNROLL for (int i = 0; i < 3; i++) {
      const Tile tile = i == 0 ? inner_.re : i == 1 ? inner_.im : inner_negated_;
      inner_right_[i] =
          Tile::generate_registers([&](int r) { return copy_register(tile.registers[r]); });
    }
  }

  // get_outer(j) gives a tile of `compute_outer`.
  template <class GetOuter>
  LK_HOST_DEVICE void run_forward(const GetOuter& get_outer, const Signal& x, Spectrum& y) {
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      const ComplexTile outer = get_outer(j);
      y[j] = {multiply_matrices(outer.re, x[j]), multiply_matrices(outer.im, x[j])};
    }
    run_butterflies<false, Tiles>(y);
    if constexpr (Warps > 1) {
      apply_warp_twiddles<false>(y);
      exchange_tiles<false>(y);
      run_butterflies<false, Warps>(y);
    }
    LK_UNROLL for (int t = 0; t < Tiles; t++) {
      const ComplexTile z = multiply_complex<false>(y[t], twiddles_[t]);
      y[t] = {multiply_matrices(z.im, inner_right_[2], multiply_matrices(z.re, inner_right_[0])),
              multiply_matrices(z.im, inner_right_[0], multiply_matrices(z.re, inner_right_[1]))};
    }
  }

  // Gives the real part, and overwrites y.
  template <class GetOuter>
  LK_HOST_DEVICE void run_inverse(const GetOuter& get_outer, Spectrum& y, Signal& x) {
    LK_UNROLL for (int t = 0; t < Tiles; t++) {
      const ComplexTile z{
          multiply_matrices(inner_.im, y[t].im, multiply_matrices(inner_.re, y[t].re)),
          multiply_matrices(inner_.re, y[t].im, multiply_matrices(inner_negated_, y[t].re))};
      y[t] = multiply_complex<true>(z, twiddles_[t]);
    }
    if constexpr (Warps > 1) {
      run_butterflies<true, Warps>(y);
      exchange_tiles<true>(y);
      apply_warp_twiddles<true>(y);
    }
    run_butterflies<true, Tiles>(y);
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      const ComplexTile outer = get_outer(j);
      x[j] = multiply_matrices(y[j].im, outer.im, multiply_matrices(y[j].re, outer.re));
    }
  }

 private:
  // magnitude * exp(2 pi i numerator / Denominator). The fast sine's error is below 1e-6.
  template <int Denominator>
  static LK_HOST_DEVICE Complex<float> compute_phase(float magnitude, unsigned numerator) {
    const int centered = int((numerator + Denominator / 2) % Denominator) - Denominator / 2;
    const float angle = centered * (6.283185307f / Denominator);
    return {magnitude * __cosf(angle), magnitude * __sinf(angle)};
  }

  template <int Denominator, class GetNumerator>
  static LK_HOST_DEVICE ComplexTile compute_phases(float magnitude, GetNumerator get_numerator) {
    const auto get_phase = [&](int i) {
      return compute_phase<Denominator>(magnitude,
                                        get_numerator(get_tile_row(i), get_tile_column(i)));
    };
    return {Tile::from_floats([&](int i) { return get_phase(i).re; }),
            Tile::from_floats([&](int i) { return get_phase(i).im; })};
  }

  // Over each run of Radix tiles. Here the forward transform has the positive exponent.
  template <bool Inverse, int Radix>
  static LK_HOST_DEVICE void run_butterflies(Spectrum& y) {
    LK_UNROLL for (int first = 0; Radix > 1 && first < Tiles; first += Radix) {
      ComplexTile points[Radix];
      LK_UNROLL for (int r = 0; r < Radix; r++) points[r] = y[first + r];
      if constexpr (Radix > 1) compute_dft<float, !Inverse>(points);
      LK_UNROLL for (int r = 0; r < Radix; r++) y[first + r] = points[r];
    }
  }

  template <bool Inverse>
  LK_HOST_DEVICE void apply_warp_twiddles(Spectrum& y) const {
    LK_UNROLL for (int t = 1; t < Tiles; t++) {
      y[t] = multiply_complex<Inverse>(
          y[t], {broadcast_tile(warp_twiddles_[t].re), broadcast_tile(warp_twiddles_[t].im)});
    }
  }

  // Going forward, tile t of each warp goes to warp t / (Tiles / Warps). After an exchange in the
  // other direction, a warp overwrites only the tiles that it has just read itself.
  template <bool Inverse>
  LK_HOST_DEVICE void exchange_tiles(Spectrum& y) {
    const int warp_rank = Group::get_warp_rank();
    const auto get_slot = [&](int t, bool is_after) {
      const int warp = is_after ? warp_rank : t / (Tiles / Warps);
      const int index = is_after ? t : t % (Tiles / Warps) * Warps + warp_rank;
      return exchange_ + warp * kSharedWords + 2 * index * kTileWords;
    };
    if (was_inverse_ == Inverse) Group::synchronize();
    was_inverse_ = Inverse;
    LK_UNROLL for (int t = 0; t < Tiles; t++) store_complex(get_slot(t, Inverse), 0, y[t]);
    Group::synchronize();
    LK_UNROLL for (int t = 0; t < Tiles; t++) y[t] = load_complex(get_slot(t, !Inverse), 0);
  }

  uint4* exchange_;
  bool was_inverse_ = true;
  ComplexTile twiddles_[Tiles], inner_;
  Tile inner_negated_, inner_right_[3];
  Complex<Half2> warp_twiddles_[Tiles];
};

}  // namespace lk::gpu
