// The forward pass of the fused encoder layer. A tile of series goes through the embedding, the
// router, the mixer and the MLP while it is in the cache, and each product prefetches for the next.
#pragma once

#include "encoder/pass.h"
#include "mix/forward.h"

namespace lk::LK_ISA {

template <class T>
class EncoderForward : EncoderPass<T> {
  using Base = EncoderPass<T>;
  using Base::args_, Base::D, Base::has_embedding_, Base::N, Base::thread_count_,
      Base::tile_series_;
  using typename Base::Activations;
  using V = Vec<T>;

 public:
  explicit EncoderForward(const EncoderArgs& args)
      : Base(args),
        mix_args_{this->create_mix_args(), {}},
        mixer_(mix_args_),
        embedding_(args.embedding, thread_count_),
        router_input_(args.router_input, thread_count_),
        router_output_(args.router_output, thread_count_),
        projection_(args.projection, thread_count_),
        widen_(args.widen, thread_count_),
        narrow_(args.narrow, thread_count_),
        zeros_(args.width_stride),
        tiles_(tile_series_ * N * args.width_stride, thread_count_),
        activations_(args.saved ? 0 : tile_series_ * this->count_saved_elements(), thread_count_) {
    fill_zeros(zeros_.get_part(), args.width_stride);
  }

  void run() const {
    const Index series_count = args_.series_count;
    prefault_pages(args_.y, series_count * N * D * sizeof(T), thread_count_);
    prefault_pages(args_.saved, series_count * this->count_saved_elements() * sizeof(T),
                   thread_count_);
    parallel_for_ranges(ceil_div(series_count, tile_series_), thread_count_,
                        [&](Index tile, int thread_index) {
                          run_tile(this->get_tile(tile * tile_series_, series_count), thread_index);
                        });
  }

 private:
  void run_tile(IndexRange series, int thread_index) const {
    const IndexRange rows = this->get_patch_rows(series),
                     next_rows = this->get_patch_rows(
                         this->get_tile(series.first + series.count, args_.series_count));
    const Activations tile =
        args_.saved ? this->view_saved(series.first)
                    : this->view_activations(activations_.get_part(thread_index), tile_series_, 0);
    const MatrixView<T> scratch{tiles_.get_part(thread_index), args_.width_stride},
        slope = args_.saved ? tile.slope : MatrixView<T>{};
    const TensorRows x_rows = get_tensor_rows<T>(args_.x, rows, args_.input_size),
                     y_rows = get_tensor_rows<T>(args_.y, rows, D);
    auto get_saved_rows = [&](MatrixView<T> matrix) {
      return Base::get_padded_rows(matrix, args_.saved ? rows.count : 0);
    };

    const MatrixView<T> embedded =
        has_embedding_ ? tile.embedded : get_input_matrix(x_rows, scratch);
    if (has_embedding_) {
      embedding_.compute_block(rows, view_or_copy<T>(x_rows, {}), embedded,
                               create_prefetcher({get_saved_rows(embedded)}));
    }
    compute_logits(series, embedded, tile);
    projection_.compute_block(
        rows, embedded, tile.values,
        create_prefetcher({get_saved_rows(tile.values), get_saved_rows(tile.mixed)}));
    for (Index i = 0; i < series.count; i++) {
      PrefetchQueue prefetcher;
      mixer_.mix_row(series.first + i, tile.logits.get_pointer(i, 0),
                     this->get_patches(tile.values, i), this->get_patches(tile.mixed, i),
                     thread_index, prefetcher);
    }
    if (args_.has_mixer_residual) {
      Base::combine_matrices(tile.mixed, embedded, rows.count, D,
                             [](V a, V b) LK_LAMBDA { return a + b; });
    }
    widen_.compute_block(rows, tile.mixed, tile.hidden,
                         create_prefetcher({get_saved_rows(tile.hidden), get_saved_rows(slope)}),
                         {}, slope);
    const MatrixView<T> y = get_output_matrix(y_rows, scratch);
    narrow_.compute_block(
        rows, tile.hidden, y,
        create_prefetcher({y_rows, get_tensor_rows<T>(args_.x, next_rows, args_.input_size)}),
        tile.mixed);
    store_rows(y, y_rows);
  }

  // logits = prior + router(the mean of `embedded` over patches).
  void compute_logits(IndexRange series, MatrixView<T> embedded, const Activations& tile) const {
    for (Index i = 0; i < series.count; i++) {
      add_column_sums<T>(embedded.get_submatrix(i * N, 0), N, D, T(1) / N, zeros_.get_part(),
                         tile.mean.get_pointer(i, 0));
    }
    router_input_.compute_block(series, tile.mean, tile.router_hidden);
    Base::combine_matrices(tile.router_hidden, tile.router_hidden, series.count, args_.router_size,
                           [](V z, V) LK_LAMBDA { return compute_tanh(z); });
    router_output_.compute_block(series, tile.router_hidden, tile.logits);
    for (Index i = 0, K = args_.basis_count; i < series.count; i++) {
      add_array(tile.logits.get_pointer(i, 0),
                static_cast<T*>(args_.prior) + (series.first + i) % args_.channel_count * K, K);
    }
  }

  const MixForwardArgs mix_args_;
  const MixerForward<T> mixer_;
  const DenseForward<T> embedding_, router_input_, router_output_, projection_, widen_, narrow_;
  const Buffer<T> zeros_, tiles_, activations_;
};

}  // namespace lk::LK_ISA
