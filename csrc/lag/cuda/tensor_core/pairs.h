// The base class of the tensor-core kernels, and the kernels that run before and after the main
// ones.
//
// Float16 has a narrow range, so every row and parameter is divided by a power of two: k to a norm
// of at most 1, alpha and beta to magnitudes of at most 1, and a row as rows.h describes.
#pragma once

#include "lag/cuda/arguments.h"
#include "lag/cuda/tensor_core/rows.h"

namespace lk::gpu {

// lagkernels/ops/lag/cuda/tensor_core.py has the same sizes.
template <class ElementType, class ParameterType, int Tiles, int Warps>
struct TensorCoreKernel : LagKernel {
  using Element = ElementType;
  using Parameter = ParameterType;
  using Fft = Transform<Tiles, Warps>;
  using Group = WarpGroup<Warps>;
  using Row = RowValues<Tiles>;
  using Words = RowWords<Element, Tiles, Warps>;
  static constexpr int kTiles = Tiles, kWarps = Warps;

  // A warp's part of a pair's table is these tiles, and so is its part of the sums of gradients.
  static constexpr int kBeta = 0, kAlpha = Tiles, kSpectrum = 2 * Tiles, kTableTiles = 4 * Tiles;

  LK_HOST_DEVICE uint4* get_table(Index pair) const {
    return args.get_buffer<uint4>(args.tables) +
           (pair * Warps + Group::get_warp_rank()) * kTableTiles * kTileWords;
  }

  // This warp's part of row `index` in a buffer of float32 rows.
  LK_HOST_DEVICE float* get_float_row(Index offset, Index index) const {
    return args.get_buffer<float>(offset) + (index * Warps + Group::get_warp_rank()) * Tiles * 256;
  }

  // The same in a buffer of packed rows.
  LK_HOST_DEVICE uint4* get_packed_row(Index offset, Index index) const {
    return args.get_buffer<uint4>(offset) +
           (index * Warps + Group::get_warp_rank()) * Tiles * kTileWords;
  }

  static LK_HOST_DEVICE void load_packed_row(const uint4* row, Tile (&tiles)[Tiles]) {
    LK_UNROLL for (int j = 0; j < Tiles; j++) {
      tiles[j] = Tile::from_bits(load_streaming(row + j * kTileWords + get_lane_index()));
    }
  }

  LK_HOST_DEVICE Index get_span_start(Index span, int span_count) const {
    return args.row_count * span / span_count;
  }

  // The row whose value at each position is get_value(position).
  template <class Get>
  static LK_HOST_DEVICE Row generate_row(Get get_value) {
    Row row;
    row.for_each_value(
        [&](float& value, int j, int i) { value = get_value(Fft::get_position(j, i)); });
    return row;
  }
};

// Writes each pair's scaling and table and, in further blocks, packs x and the gradient.
template <class Base>
struct TensorCorePrepare : Base {
  static constexpr int kMinBlocks = 2;
  using Base::args, Base::kTiles, Base::kWarps;
  using Element = typename Base::Element;
  using Parameter = typename Base::Parameter;
  using Fft = typename Base::Fft;
  using Group = typename Base::Group;
  using Row = typename Base::Row;
  using Words = typename Base::Words;

  // Parameters of uniform magnitude give an error of up to 1.3e-3 before the last rounding.
  static constexpr float kMaxAmplification = Element::kMantissaBits > 7 ? 1.4f : 9;

  LK_HOST_DEVICE void run() const {
    const Index pair_count = args.get_pair_count();
    const Index x_end = pair_count + args.channel_count * args.maps_in * args.x_span_count;
    for_each_task(x_end + args.channel_count * args.maps_out * args.grad_span_count,
                  [&](Index task) {
                    if (task < pair_count) return write_table(task);
                    pack_rows(task >= x_end, task - (task >= x_end ? x_end : pair_count));
                  });
  }

 private:
  LK_HOST_DEVICE void write_table(Index pair) const {
    const auto p = args.template get_parameters<float, Parameter>(pair);
    const PairSummary summary = p.compute_summary(ThreadBlock{});
    PairScaling scaling = p.measure_scaling(ThreadBlock{}, summary, 2 * Fft::kSize,
                                            kMaxAmplification, args.dalpha, args.dbeta);
    // If both scales have few large values, the product of the two spectra in dk is subnormal.
    const double squares = summary.alpha.squares * summary.beta.squares;
    const double max_squares =
        get_power_of_two(2 * (scaling.alpha_exponent + scaling.beta_exponent)) * args.horizon *
        args.lookback;
    scaling.needs_direct |=
        args.dk && squares > 0 && squares < 1e-14 * Fft::kSize * Fft::kSize * max_squares;
    if (threadIdx.x == 0) args.get_scalings()[pair] = scaling;

    uint4* table = this->get_table(pair);
    const auto load_tiles = [&](int exponent, Tile(&tiles)[kTiles], auto get_value) {
      const PowerOfTwo power(-exponent);
      this->generate_row([&](int position) { return power.scale_value(get_value(position)); })
          .round_to_tiles(tiles);
    };
    Tile tiles[kTiles];
    if (Group::get_index() > 0) {
      if (Group::get_index() > 1) return;
      load_tiles(scaling.beta_exponent, tiles,
                 [&](int l) { return l < args.lookback ? p.get_beta(l) : 0; });
      LK_UNROLL for (int j = 0; j < kTiles; j++) store_tile(table, Base::kBeta + j, tiles[j]);
      load_tiles(scaling.alpha_exponent, tiles,
                 [&](int h) { return h < args.horizon ? p.get_alpha(h) : 0; });
      LK_UNROLL for (int j = 0; j < kTiles; j++) store_tile(table, Base::kAlpha + j, tiles[j]);
      if (!args.bias || pair % args.maps_in) return;
      const Parameter* bias =
          args.template get_row<Parameter>(args.bias, pair / args.maps_in, args.horizon);
      return this->generate_row([&](int h) { return h < args.horizon ? float(bias[h]) : 0; })
          .store_floats(this->get_float_row(args.bias_tables, pair / args.maps_in));
    }

    // Lag L-1+d belongs at power d, and z^-N = -i. The two factors of 16 undo the unitary scale.
    Fft fft(get_shared_memory<uint4>(), Directions::forward, 1);
    const auto outer = Fft::template compute_outer<false>();
    ComplexTile positive[kTiles], negative[kTiles];
    const Parameter* diagonal = p.k + (args.lookback - 1);
    load_tiles(scaling.k_exponent - 4, tiles,
               [&](int d) { return d < args.horizon ? float(diagonal[d]) : 0; });
    fft.run_forward(outer, tiles, positive);
    load_tiles(scaling.k_exponent - 4, tiles, [&](int power) {
      return Fft::kSize - power < args.lookback ? float(diagonal[power - Fft::kSize]) : 0;
    });
    fft.run_forward(outer, tiles, negative);
    LK_UNROLL for (int t = 0; t < kTiles; t++) {
      store_complex(table, Base::kSpectrum / 2 + t,
                    positive[t] + rotate_90_degrees<false>(negative[t]));
    }
  }

  // Converts a span of one map's rows to tiles once, for all pairs. The gradient is multiplied by
  // the slope, and summed for the bias.
  LK_HOST_DEVICE void pack_rows(bool is_gradient, Index task) const {
    const int length = is_gradient ? args.horizon : args.lookback;
    const int span_count = is_gradient ? args.grad_span_count : args.x_span_count;
    const Index series_count = args.channel_count * (is_gradient ? args.maps_out : args.maps_in);
    const Index series = task % series_count, span = task / series_count;
    const Element* source = static_cast<Element*>(is_gradient ? args.y : args.x);
    const Element* slopes = is_gradient ? static_cast<Element*>(args.slope) : nullptr;
    int* exponents =
        args.template get_buffer<int>(is_gradient ? args.grad_exponents : args.x_exponents);
    const Index stride = Group::get_count() * series_count;
    const Index end = this->get_span_start(span + 1, span_count) * series_count;

    Group group;
    Row sums{};
    Index index =
        (this->get_span_start(span, span_count) + Group::get_index()) * series_count + series;
    LK_NO_UNROLL for (; index < end; index += stride) {
      Words words;
      words.load_row(source + index * length, length);
      if (index + 2 * stride < end) {
        words.prefetch_row(source + (index + 2 * stride) * length, length);
        if (slopes) words.prefetch_row(slopes + (index + 2 * stride) * length, length);
      }
      Row row = words.unpack_row();
      if (slopes) {
        words.load_row(slopes + index * length, length);
        const Row slope = words.unpack_row();
        row.for_each_value(
            [&](float& value, int j, int i) { value = apply_slope(value, slope.values[j][i]); });
      }
      sums.for_each_value([&](float& sum, int j, int i) { sum += row.values[j][i]; });
      const int exponent = row.normalize_norm(group);
      if (threadIdx.x % (32 * kWarps) == 0) exponents[index] = exponent;
      Tile tiles[kTiles];
      row.round_to_tiles(tiles);
      uint4* packed = this->get_packed_row(is_gradient ? args.packed_grad : args.packed_x, index);
      LK_UNROLL for (int j = 0; j < kTiles; j++) store_tile(packed, j, tiles[j]);
    }
    if (!is_gradient || !args.dbias) return;

    float* shared = get_shared_memory<float>();
    sums.store_floats(shared + get_warp_index() * kTiles * 256);
    __syncthreads();
    float* totals = args.template get_buffer<float>(args.bias_sums) + task * Fft::kSize;
    for (int i = threadIdx.x; i < Fft::kSize; i += blockDim.x) {
      float total = 0;
      for (int other = 0; other < Group::get_count(); other++)
        total += shared[other * Fft::kSize + i];
      totals[i] = total;
    }
  }
};

// A block of two groups writes one pair's gradients from their sums.
template <class Base>
struct TensorCoreFinish : Base {
  using Base::args, Base::kTiles;
  using Parameter = typename Base::Parameter;
  using Fft = typename Base::Fft;
  using Group = typename Base::Group;
  using Row = typename Base::Row;

  LK_HOST_DEVICE void run() const {
    for_each_task(args.get_pair_count(), [&](Index pair) {
      const PairScaling scaling = args.get_scalings()[pair];
      const float* sums = args.template get_buffer<float>(args.pair_sums) +
                          (pair * Base::kWarps + Group::get_warp_rank()) * Base::kTableTiles * 256;
      if (Group::get_index() == 0) {
        if (args.dk)
          write_dk(pair, sums + Base::kSpectrum * 256,
                   scaling.alpha_exponent + scaling.beta_exponent);
        return;
      }
      const auto write_gradient = [&](void* tensor, Index index, int length, const float* tiles,
                                      int exponent) {
        if (!tensor) return;
        store_row(Row::load_floats(tiles), exponent,
                  args.template get_row<Parameter>(tensor, index, length), 0, length);
      };
      write_gradient(args.dbeta, pair, args.lookback, sums + Base::kBeta * 256,
                     scaling.k_exponent + scaling.alpha_exponent);
      write_gradient(args.dalpha, pair, args.horizon, sums + Base::kAlpha * 256,
                     scaling.k_exponent + scaling.beta_exponent);
      const Index series = pair / args.maps_in;
      if (pair % args.maps_in == 0)
        write_gradient(args.dbias, series, args.horizon,
                       this->get_float_row(args.bias_sums, series), 0);
    });
  }

 private:
  // Stores position p at result[p + shift], if that is in [0, length).
  static LK_HOST_DEVICE void store_row(Row row, int exponent, Parameter* result, int shift,
                                       int length) {
    const PowerOfTwo power(exponent);
    row.for_each_value([&](float value, int j, int i) {
      const unsigned index = Fft::get_position(j, i) + shift;
      if (index < unsigned(length)) result[index] = power.scale_value(value);
    });
  }

  // The transpose of the spectrum's computation in `write_table`.
  LK_HOST_DEVICE void write_dk(Index pair, const float* sums, int exponent) const {
    Group group;
    auto bins = RowValues<2 * kTiles>::load_floats(sums);
    exponent += bins.normalize_maximum(group) + 4;
    Tile parts[2 * kTiles], tiles[kTiles];
    bins.round_to_tiles(parts);
    Fft fft(get_shared_memory<uint4>(), Directions::inverse, 1);
    const auto outer = Fft::template compute_outer<true>();
    Parameter* dk = args.template get_row<Parameter>(args.dk, pair, args.get_lag_count());
    LK_UNROLL for (int is_negative = 0; is_negative < 2; is_negative++) {
      ComplexTile spectrum[kTiles];
      LK_UNROLL for (int t = 0; t < kTiles; t++) {
        spectrum[t] = {parts[2 * t], parts[2 * t + 1]};
        if (is_negative) spectrum[t] = rotate_90_degrees<true>(spectrum[t]);
      }
      fft.run_inverse(outer, spectrum, tiles);
      const int shift = args.lookback - 1 - is_negative * Fft::kSize;
      store_row(Row::from_tiles(tiles, 0), exponent, dk, shift, args.get_lag_count());
    }
  }
};

}  // namespace lk::gpu
