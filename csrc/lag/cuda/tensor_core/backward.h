// The backward pass on tensor cores, in the four transforms per pair that lag/cpu/fft/pair.h
// describes.
//
// A task takes one input map over a span of rows, a chunk at a time. Each group of warps takes up
// to 16 rows of the chunk through one pair, and sums that pair's gradients in float16.
// The block adds its groups' sums, in a fixed order, to the span's float32 sums, and goes on to
// the next output map. Meanwhile shared memory holds each row's dx. Nothing is atomic.
#pragma once

#include "lag/cuda/tensor_core/pairs.h"

namespace lk::gpu {

template <class Base>
struct TensorCoreBackward : Base {
  using Base::args, Base::kTableTiles, Base::kTiles, Base::kWarps;
  using Element = typename Base::Element;
  using Fft = typename Base::Fft;
  using Group = typename Base::Group;
  static constexpr int kTableWords = kWarps * kTableTiles * kTileWords;

  LK_HOST_DEVICE void run() const {
    // Shared memory has the outer matrices, a table, each group's sums, and each warp's dx. The
    // sums of dk are in registers until a pair ends, so the transforms use their memory.
    uint4* shared = get_shared_memory<uint4>();
    uint4 *table = shared + kTableWords, *group_sums = table + kTableWords;
    Context context{typename Fft::SharedOuterMatrices(shared), Fft(group_sums),
                    table + Group::get_warp_rank() * Fft::kSharedWords,
                    group_sums + get_warp_index() * Fft::kSharedWords,
                    group_sums + Group::get_count() * kTableWords +
                        get_warp_index() * args.chunk_row_count * kTiles * kTileWords};

    LK_NO_UNROLL for (Index task = blockIdx.x;
                      task < args.channel_count * args.span_count * args.maps_in;
                      task += gridDim.x) {
      // Neighbouring tasks read the same gradient at about the same time.
      const Index span = task / args.maps_in % args.span_count,
                  channel = task / args.maps_in / args.span_count;
      const int n = task % args.maps_in;
      const Index first_pair = channel * args.maps_out * args.maps_in + n;
      const Index span_start = this->get_span_start(span, args.span_count);
      const int row_count = this->get_span_start(span + 1, args.span_count) - span_start;
      const int chunk_count = ceil_div(row_count, Group::get_count() * args.chunk_row_count);
      const int part_count = chunk_count * Group::get_count();
      float* totals = args.template get_buffer<float>(args.pair_sums) + span * args.pair_sums_size;
      copy_table(first_pair, table);

      LK_NO_UNROLL for (int part = Group::get_index(); part < part_count;
                        part += Group::get_count()) {
        const int start = Index(row_count) * part / part_count;
        const int count = Index(row_count) * (part + 1) / part_count - start;
        // A group with no rows loads the span's first, which exists.
        const Index row = (span_start + (count ? start : 0)) * args.channel_count + channel;
        int dx_exponents = RunningExponent{}.value;  // lane i has row i's
        PackedRows rows;
        load_rows(row * args.maps_in + n, row * args.maps_out, rows);

        LK_NO_UNROLL for (int m = 0; m < args.maps_out; m++) {
          const Index pair = first_pair + Index(m) * args.maps_in;
          const PairScaling scaling = args.get_scalings()[pair];
          RowCursor cursor{row * args.maps_in + n, row * args.maps_out + m, m,
                           scaling.k_exponent + scaling.alpha_exponent + scaling.beta_exponent};
          Sums sums{};
          wait_for_copies();
          __syncthreads();
          LK_UNROLL for (int j = 0; j < Base::kSpectrum; j++) store_tile(context.sums, j, {});
          LK_NO_UNROLL for (int i = 0; i < count; i++)
              add_row(context, cursor, i, count, rows, sums, dx_exponents);

          // The next rows and table load while the sums are added up.
          const bool is_last_map = m + 1 == args.maps_out;
          if (!is_last_map) load_rows(row * args.maps_in + n, row * args.maps_out + m + 1, rows);
          Group::synchronize();
          store_sums(sums, context.sums);
          if (args.maps_out > 1 && !(is_last_map && part + Group::get_count() >= part_count)) {
            copy_table(is_last_map ? first_pair : pair + args.maps_in, table);
          }
          add_group_sums(group_sums, totals + pair * kTableWords * 8, part < Group::get_count());
        }
      }
    }
  }

 private:
  struct Context {
    typename Fft::SharedOuterMatrices outer;
    Fft fft;
    const uint4* table;
    uint4 *sums, *dx;
  };

  struct RowCursor {
    Index x_index, grad_index;  // of the current row's maps
    int m, pair_exponent;
  };

  struct PackedRows {
    Tile x[kTiles], grad[kTiles];
    int x_exponent, grad_exponent;
  };

  struct Sums {
    ComplexTile dk[kTiles];
    RunningExponent exponent;
  };

  static LK_HOST_DEVICE float* get_group_scales() {
    __shared__ float scales[8];
    return scales;
  }

  LK_HOST_DEVICE void copy_table(Index pair, uint4* table) const {
    const uint4* source = args.template get_buffer<uint4>(args.tables) + pair * kTableWords;
    for (int i = threadIdx.x; i < kTableWords; i += blockDim.x) start_copy(table + i, source + i);
  }

  LK_HOST_DEVICE void load_rows(Index x_index, Index grad_index, PackedRows& rows) const {
    this->load_packed_row(this->get_packed_row(args.packed_x, x_index), rows.x);
    this->load_packed_row(this->get_packed_row(args.packed_grad, grad_index), rows.grad);
    rows.x_exponent = args.template get_buffer<int>(args.x_exponents)[x_index];
    rows.grad_exponent = args.template get_buffer<int>(args.grad_exponents)[grad_index];
  }

  // Consumes `rows`, which are row i of `count`, and loads the next.
  LK_HOST_DEVICE void add_row(Context& context, RowCursor& cursor, int i, int count,
                              PackedRows& rows, Sums& sums, int& dx_exponents) const {
    const Half2 weight =
        sums.exponent.align_term(rows.x_exponent + rows.grad_exponent, [&](Half2 ratio) {
          LK_UNROLL for (ComplexTile& dk : sums.dk) dk = dk * ratio;
          LK_UNROLL for (int j = 0; j < Base::kSpectrum; j++)
              store_tile(context.sums, j, load_tile(context.sums, j) * ratio);
        });
    const int dx_term_exponent = rows.grad_exponent + cursor.pair_exponent;
    const Index x_index = cursor.x_index;
    if (i + 1 < count) {
      cursor.x_index += args.channel_count * args.maps_in,
          cursor.grad_index += args.channel_count * args.maps_out;
    }
    if (get_lane_index() < 4 * kTiles) {
      prefetch_to_l2(this->get_packed_row(args.packed_x, cursor.x_index) + 8 * get_lane_index());
      prefetch_to_l2(this->get_packed_row(args.packed_grad, cursor.grad_index) +
                     8 * get_lane_index());
    }

    Tile x[kTiles], signal[kTiles];
    ComplexTile u[kTiles], v[kTiles];
    const auto outer = context.outer.template get_loader<false>();
    LK_UNROLL for (int j = 0; j < kTiles; j++) signal[j] =
        rows.grad[j] * load_tile(context.table, Base::kAlpha + j);
    context.fft.run_forward(outer, signal, v);
    LK_UNROLL for (int j = 0; j < kTiles; j++) {
      x[j] = rows.x[j] * weight;
      signal[j] = x[j] * load_tile(context.table, Base::kBeta + j);
    }
    context.fft.run_forward(outer, signal, u);
    LK_UNROLL for (int t = 0; t < kTiles; t++) {
      ComplexTile& dk = sums.dk[t];
      dk.re = multiply_add(v[t].re, u[t].re, multiply_add(v[t].im, u[t].im, dk.re));
      dk.im = multiply_add(v[t].im, u[t].re, multiply_add(-v[t].re, u[t].im, dk.im));
      const ComplexTile spectrum = load_complex(context.table, Base::kSpectrum / 2 + t);
      u[t] = multiply_complex<false>(u[t], spectrum), v[t] = multiply_complex<true>(v[t], spectrum);
    }

    const auto add_products = [&](int first, const Tile(&factors)[kTiles]) {
      LK_UNROLL for (int j = 0; j < kTiles; j++) {
        store_tile(context.sums, first + j,
                   multiply_add(signal[j], factors[j], load_tile(context.sums, first + j)));
      }
    };
    const auto inverse_outer = context.outer.template get_loader<true>();
    context.fft.run_inverse(inverse_outer, u, signal);
    add_products(Base::kAlpha, rows.grad);
    load_rows(cursor.x_index, cursor.grad_index, rows);
    context.fft.run_inverse(inverse_outer, v, signal);
    add_products(Base::kBeta, x);
    if (!args.dx) return;

    Tile dx[kTiles] = {};
    if (cursor.m > 0) {
      LK_UNROLL for (int j = 0; j < kTiles; j++) dx[j] = load_tile(context.dx, i * kTiles + j);
    }
    RunningExponent exponent{__shfl_sync(~0u, dx_exponents, i)};
    const Half2 factor = exponent.align_term(dx_term_exponent, [&](Half2 ratio) {
      LK_UNROLL for (Tile& tile : dx) tile = tile * ratio;
    });
    if (get_lane_index() == i) dx_exponents = exponent.value;
    LK_UNROLL for (int j = 0; j < kTiles; j++) {
      dx[j] = multiply_add(signal[j], load_tile(context.table, Base::kBeta + j) * factor, dx[j]);
    }
    if (cursor.m + 1 < args.maps_out) {
      LK_UNROLL for (int j = 0; j < kTiles; j++) store_tile(context.dx, i * kTiles + j, dx[j]);
    } else {
      Base::Words::pack_row(Base::Row::from_tiles(dx, exponent.value))
          .store_row(static_cast<Element*>(args.dx) + x_index * args.lookback, args.lookback);
    }
  }

  // Ends with a barrier.
  static LK_HOST_DEVICE void store_sums(const Sums& sums, uint4* local_data) {
    LK_UNROLL for (int t = 0; t < kTiles; t++)
        store_complex(local_data, Base::kSpectrum / 2 + t, sums.dk[t]);
    if (threadIdx.x % (32 * kWarps) == 0) {
      get_group_scales()[Group::get_index()] = PowerOfTwo(sums.exponent.value).scale_value(1);
    }
    __syncthreads();
  }

  static LK_HOST_DEVICE void add_group_sums(const uint4* group_sums, float* totals, bool is_first) {
    const uint2* parts = reinterpret_cast<const uint2*>(group_sums);
    LK_NO_UNROLL for (int i = threadIdx.x; i < 2 * kTableWords; i += blockDim.x) {
      float4 &total = reinterpret_cast<float4*>(totals)[i], sum{};
      const float4 previous = is_first ? float4{} : total;
      LK_UNROLL for (int group = 0; group < Base::kMaxThreads / (32 * kWarps); group++) {
        if (group >= Group::get_count()) break;
        const uint2 bits = parts[group * 2 * kTableWords + i];
        const float2 low = Float16::unpack_pair(bits.x), high = Float16::unpack_pair(bits.y);
        const float scale = get_group_scales()[group];
        sum = {sum.x + low.x * scale, sum.y + low.y * scale, sum.z + high.x * scale,
               sum.w + high.y * scale};
      }
      total = {previous.x + sum.x, previous.y + sum.y, previous.z + sum.z, previous.w + sum.w};
    }
  }
};

}  // namespace lk::gpu
