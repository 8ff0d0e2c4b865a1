// The forward pass on tensor cores. A task makes one output map over a span of rows, so its tables
// stay in the L1 cache. Each group of warps takes one row at a time through all input maps.
#pragma once

#include "lag/cuda/tensor_core/pairs.h"

namespace lk::gpu {

// The slope that marks a ReLU input too near 0 for its sign to be certain.
constexpr float kUncertainSlope = 0.5f;

// Unless IsPacked, it converts x itself, which suits few output maps.
template <class Base, Activation Kind, bool IsPacked>
struct TensorCoreForward : Base {
  using Base::args, Base::kTiles;
  using Element = typename Base::Element;
  using Fft = typename Base::Fft;
  using Group = typename Base::Group;
  using Row = typename Base::Row;
  using Words = typename Base::Words;

  LK_HOST_DEVICE void run() const {
    const typename Fft::SharedOuterMatrices shared_outer(get_shared_memory<uint4>());
    Fft fft(get_shared_memory<uint4>() + shared_outer.kWords);
    __syncthreads();
    const auto outer = shared_outer.template get_loader<false>();
    const auto inverse_outer = shared_outer.template get_loader<true>();
    Group group;
    const Index task_count = args.channel_count * args.span_count * args.maps_out;
    LK_NO_UNROLL for (Index task = blockIdx.x; task < task_count; task += gridDim.x) {
      // Neighbouring tasks share their rows, which therefore come from the L2 cache.
      const Index span = task / args.maps_out % args.span_count,
                  channel = task / args.maps_out / args.span_count;
      const Index series = channel * args.maps_out + task % args.maps_out;
      const Index first_row = this->get_span_start(span, args.span_count) + Group::get_index();
      int remaining = this->get_span_start(span + 1, args.span_count) - first_row;
      if (remaining <= 0) continue;
      const Index row_step = Group::get_count() * args.channel_count;
      Index output = first_row * args.channel_count * args.maps_out + series;
      Input input{(first_row * args.channel_count + channel) * args.maps_in};
      load_input(input);

      LK_NO_UNROLL for (; remaining > 0;
                        remaining -= Group::get_count(), output += row_step * args.maps_out) {
        if (!IsPacked && remaining > 2 * Group::get_count()) {
          Words::prefetch_row(static_cast<Element*>(args.x) +
                                  (input.index + 2 * row_step * args.maps_in) * args.lookback,
                              args.lookback);
        }
        const uint4* table = this->get_table(series * args.maps_in);
        const PairScaling* scaling = args.get_scalings() + series * args.maps_in;
        Tile total[kTiles] = {};
        RunningExponent total_exponent;
        float energy = 0;  // of the spectra, which sets the size of the rounding errors

        LK_NO_UNROLL for (int n = args.maps_in - 1; n >= 0; n--) {
          Tile x[kTiles];
          const int exponent = convert_input(input, group, x) + scaling->k_exponent +
                               scaling->alpha_exponent + scaling->beta_exponent;
          const Half2 factor = total_exponent.align_term(exponent, [&](Half2 ratio) {
            LK_UNROLL for (Tile& tile : total) tile = tile * ratio;
            energy *= get_square(ratio);
          });
          LK_UNROLL for (int j = 0; j < kTiles; j++) x[j] =
              x[j] * load_tile(table, Base::kBeta + j);
          // After the last row this loads it again, which is cheaper than a branch.
          input.index += n                                ? 1
                         : remaining > Group::get_count() ? 1 + (row_step - 1) * args.maps_in
                                                          : 0;
          load_input(input);

          ComplexTile y[kTiles];
          fft.run_forward(outer, x, y);
          add_energy(y, factor, energy);
          LK_UNROLL for (int t = 0; t < kTiles; t++) {
            y[t] = multiply_complex<false>(y[t], load_complex(table, Base::kSpectrum / 2 + t));
          }
          add_energy(y, factor, energy);
          fft.run_inverse(inverse_outer, y, x);
          LK_UNROLL for (int j = 0; j < kTiles; j++) {
            total[j] = multiply_add(x[j], load_tile(table, Base::kAlpha + j) * factor, total[j]);
          }
          table += Base::kWarps * Base::kTableTiles * kTileWords, scaling++;
        }

        float error_bound = 0;
        if constexpr (Kind == Activation::relu) {
          // Six standard deviations, with the rounding of the sum over maps.
          const float variance =
              group.sum_lanes(energy) * (1 + args.maps_in / 16.f) / (2 * Fft::kSize);
          error_bound = PowerOfTwo(total_exponent.value).scale_value(3e-3f * std::sqrt(variance));
        }
        store_output(Row::from_tiles(total, total_exponent.value), series, output, error_bound);
      }
    }
  }

 private:
  // The next map of x, loaded while the current one is transformed.
  struct Input {
    Index index;
    Words words;
    Tile tiles[kTiles];
    int exponent;
  };

  LK_HOST_DEVICE void load_input(Input& input) const {
    if constexpr (IsPacked) {
      this->load_packed_row(this->get_packed_row(args.packed_x, input.index), input.tiles);
      input.exponent = args.template get_buffer<int>(args.x_exponents)[input.index];
    } else {
      input.words.load_row(static_cast<Element*>(args.x) + input.index * args.lookback,
                           args.lookback);
    }
  }

  // Returns the tiles' exponent.
  static LK_HOST_DEVICE int convert_input(const Input& input, Group& group, Tile (&x)[kTiles]) {
    if constexpr (IsPacked) {
      LK_UNROLL for (int j = 0; j < kTiles; j++) x[j] = input.tiles[j];
      return input.exponent;
    } else {
      Row row = input.words.unpack_row();
      const int exponent = row.normalize_maximum(group);
      row.round_to_tiles(x);
      return exponent;
    }
  }

  static LK_HOST_DEVICE float get_square(Half2 value) {
    const float widened = Float16::unpack_pair(value.bits).x;
    return widened * widened;
  }

  LK_HOST_DEVICE void add_energy(const ComplexTile (&y)[kTiles], Half2 factor,
                                 float& energy) const {
    if (Kind != Activation::relu || !args.slope) return;
    float squares = 0;
    LK_UNROLL for (int t = 0; t < kTiles; t++) {
      LK_UNROLL for (int i = 0; i < kTileElements; i++) {
        const float re = y[t].re.get_element(i), im = y[t].im.get_element(i);
        squares += re * re + im * im;
      }
    }
    energy += squares * get_square(factor);
  }

  LK_HOST_DEVICE void store_output(Row z, Index series, Index output, float error_bound) const {
    if (args.bias) {
      const Row bias = Row::load_floats(this->get_float_row(args.bias_tables, series));
      z.for_each_value([&](float& value, int j, int i) { value += bias.values[j][i]; });
    }
    if constexpr (Kind != Activation::none) {
      Row slopes;
      z.for_each_value([&](float& value, int j, int i) {
        const bool is_uncertain = Kind == Activation::relu && std::fabs(value) < error_bound;
        const float slope =
            Kind == Activation::gelu ? apply_fast_gelu(value) : apply_activation(Kind, value);
        slopes.values[j][i] = is_uncertain ? kUncertainSlope : slope;
      });
      if (args.slope)
        Words::pack_row(slopes).store_row(static_cast<Element*>(args.slope) + output * args.horizon,
                                          args.horizon);
    }
    Words::pack_row(z).store_row(static_cast<Element*>(args.y) + output * args.horizon,
                                 args.horizon);
  }

  // As `apply_activation`, by Abramowitz and Stegun's formula 7.1.26, which shares its exponential
  // with the slope. The probability is within 1e-7.
  static LK_HOST_DEVICE float apply_fast_gelu(float& z) {
    const float t = __fdividef(1, 1 + 0.23164189f * std::fabs(z)), density = __expf(-0.5f * z * z);
    const float tail =
        density * t *
        (0.127414796f +
         t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
    const float probability = z < 0 ? tail : 1 - tail;
    const float slope = probability + z * density * 0.39894228f;
    z *= probability;
    return slope;
  }
};

// Replaces each uncertain ReLU slope by that of a direct sum, since a few wrong signs exceed the
// gradients' error bound. A warp scans 256 slopes at a time, and all its lanes share each sum.
template <class Element, class Parameter>
struct RefineSlopes : LagKernel {
  LK_HOST_DEVICE void run() const {
    Element* slopes = static_cast<Element*>(args.slope);
    const Index count = args.row_count * args.channel_count * args.maps_out * args.horizon;
    for (Index first = (Index(blockIdx.x) * 8 + get_warp_index()) * 256; first < count;
         first += Index(gridDim.x) * 2048) {
      uint32_t pending_parts = 0;
      LK_UNROLL for (int part = 0; part < 8; part++) {
        const Index index = first + 32 * part + get_lane_index();
        pending_parts |= uint32_t(index < count && float(slopes[index]) == kUncertainSlope) << part;
      }
      while (const uint32_t lanes = __ballot_sync(~0u, pending_parts)) {
        const int lane = __ffs(lanes) - 1, part = __ffs(__shfl_sync(~0u, pending_parts, lane)) - 1;
        const Index index = first + 32 * part + lane;
        float z = compute_output(index / args.horizon, index % args.horizon);
        if (get_lane_index() != lane) continue;
        slopes[index] = apply_activation(Activation::relu, z);
        pending_parts &= pending_parts - 1;
      }
    }
  }

 private:
  LK_HOST_DEVICE float compute_output(Index output, int h) const {
    const Index series = output % (args.channel_count * args.maps_out);
    const Element* x =
        static_cast<Element*>(args.x) + output / args.maps_out * args.maps_in * args.lookback;
    float total = 0;
    for (int n = 0; n < args.maps_in; n++, x += args.lookback) {
      const auto p = args.get_parameters<float, Parameter>(series * args.maps_in + n);
      const float alpha = p.get_alpha(h);
      for (int l = get_lane_index(); l < args.lookback; l += 32) {
        total += alpha * float(p.k[args.lookback - 1 + h - l]) * p.get_beta(l) * float(x[l]);
      }
    }
    total = reduce_warp(total, [](float x, float y) { return x + y; });
    return total +
           (args.bias ? float(args.get_row<Parameter>(args.bias, series, args.horizon)[h]) : 0);
  }
};

}  // namespace lk::gpu
