// The backward pass of the fused encoder layer. The gradient of a tile of series alternates between
// two scratch matrices, and each product prefetches the saved activations that a later one reads.
#pragma once

#include "encoder/pass.h"
#include "mix/backward.h"

namespace lk::LK_ISA {

template <class T>
class EncoderBackward : EncoderPass<T> {
  using Base = EncoderPass<T>;
  using Base::args_, Base::D, Base::has_embedding_, Base::N, Base::thread_count_,
      Base::tile_series_;
  using typename Base::Activations;
  using Slice = typename MixerBackward<T>::Slice;
  using V = Vec<T>;

 public:
  explicit EncoderBackward(const EncoderArgs& args)
      : Base(args),
        slice_count_(
            choose_slice_count(args.series_count * N, thread_count_, 4096, 1, thread_count_)),
        stride_(std::max({args.width_stride, args.hidden_stride, args.router_stride,
                          args.basis_stride, get_padded_stride<T>(args.input_size)})),
        mix_args_{this->create_mix_args(), {}, {}, nullptr, args.dbases},
        mixer_(mix_args_, slice_count_),
        embedding_(args.embedding, has_embedding_ && args.dx, slice_count_, thread_count_),
        router_input_(args.router_input, true, slice_count_, thread_count_),
        router_output_(args.router_output, true, slice_count_, thread_count_),
        projection_(args.projection, true, slice_count_, thread_count_),
        widen_(args.widen, true, slice_count_, thread_count_),
        narrow_(args.narrow, true, slice_count_, thread_count_),
        prior_sums_(args.dprior, args.channel_count * args.basis_count, slice_count_, 1),
        scratch_(3 * tile_series_ * (N + 1) * stride_, thread_count_) {}

  void run() const {
    const Index series_count = args_.series_count;
    const auto layers = {&embedding_,  &router_input_, &router_output_,
                         &projection_, &widen_,        &narrow_};
    prefault_pages(args_.dx, series_count * N * args_.input_size * sizeof(T), thread_count_);
    parallel_for_ranges(slice_count_, thread_count_, [&](Index index, int thread_index) {
      const Slice slice{index, series_count * index / slice_count_,
                        series_count * (index + 1) / slice_count_, thread_index};
      mixer_.clear_sums(slice);
      for (const auto* layer : layers) layer->clear_sums(index, layer->get_all_columns());
      if (args_.dprior)
        fill_zeros(prior_sums_.get_slice(index), args_.channel_count * args_.basis_count);
      for (Index first = slice.first_row; first < slice.end_row; first += tile_series_)
        run_tile(this->get_tile(first, slice.end_row), slice);
    });
    mixer_.store_basis_gradient();
    for (const auto* layer : layers) layer->store_parameter_gradients();
    prior_sums_.reduce_all();
  }

 private:
  void run_tile(IndexRange series, const Slice& slice) const {
    const IndexRange rows = this->get_patch_rows(series),
                     next_rows = this->get_patch_rows(
                         this->get_tile(series.first + series.count, slice.end_row));
    const IndexRange width_columns{0, D}, hidden_columns{0, args_.hidden_size};
    const Activations tile = this->view_saved(series.first);
    const MatrixView<T> scratch{scratch_.get_part(slice.thread_index), stride_},
        first_gradient = scratch.get_submatrix(tile_series_ * N, 0),
        second_gradient = first_gradient.get_submatrix(tile_series_ * N, 0),
        dlogits = second_gradient.get_submatrix(tile_series_ * N, 0);
    const TensorRows x_rows = get_tensor_rows<T>(args_.x, rows, args_.input_size),
                     dx_rows = get_tensor_rows<T>(args_.dx, rows, args_.input_size);
    auto prefetch_saved = [&](MatrixView<T> matrix) {
      return create_prefetcher({Base::get_padded_rows(matrix, rows.count)});
    };

    const MatrixView<T> dy = get_input_matrix(get_tensor_rows<T>(args_.y, rows, D), scratch);
    const MatrixView<T> dnarrowed = first_gradient, dhidden = second_gradient;
    narrow_.backpropagate_epilogue(rows, dy, {}, dnarrowed);
    narrow_.add_parameter_gradients(slice.index, rows.count, hidden_columns, dnarrowed, tile.hidden,
                                    prefetch_saved(tile.slope));
    narrow_.compute_input_gradient(rows.count, hidden_columns, dnarrowed, dhidden,
                                   prefetch_saved(tile.mixed));

    const MatrixView<T> dmixed = first_gradient;
    widen_.backpropagate_epilogue(rows, dhidden, tile.slope, dhidden);
    widen_.add_parameter_gradients(slice.index, rows.count, width_columns, dhidden, tile.mixed,
                                   prefetch_saved(tile.values));
    widen_.compute_input_gradient(
        rows.count, width_columns, dhidden, dmixed,
        has_embedding_ ? prefetch_saved(tile.embedded) : create_prefetcher({x_rows}), dy);

    const MatrixView<T> dvalues = second_gradient;
    fill_zeros(dlogits.data, series.count * stride_);
    for (Index i = 0; i < series.count; i++) {
      PrefetchQueue prefetcher;
      mixer_.backpropagate_row(
          {series.first + i, tile.logits.get_pointer(i, 0), this->get_patches(tile.values, i),
           this->get_patches(dmixed, i), this->get_patches(dvalues, i), dlogits.get_pointer(i, 0)},
          slice, prefetcher);
    }
    const MatrixView<T> dmean = backpropagate_logits(series, slice.index, tile, dlogits);

    const MatrixView<T> dembedded =
        has_embedding_ || !args_.dx ? first_gradient : get_output_matrix(dx_rows, first_gradient);
    projection_.add_parameter_gradients(
        slice.index, rows.count, width_columns, dvalues,
        has_embedding_ ? tile.embedded : get_input_matrix(x_rows, scratch),
        create_prefetcher({x_rows, dx_rows}));
    projection_.compute_input_gradient(
        rows.count, width_columns, dvalues, dembedded,
        create_prefetcher(
            {get_tensor_rows<T>(args_.y, next_rows, D),
             Base::get_padded_rows(tile.hidden.get_submatrix(rows.count, 0), next_rows.count)}),
        args_.has_mixer_residual ? dmixed : MatrixView<T>{});
    for (Index i = 0; i < series.count; i++) {
      Base::combine_matrices(dembedded.get_submatrix(i * N, 0), {dmean.get_pointer(i, 0), 0}, N, D,
                             [factor = T(1) / N](V a, V b) LK_LAMBDA { return a + b * factor; });
    }
    if (!has_embedding_) {
      if (args_.dx) store_rows(dembedded, dx_rows);
      return;
    }

    const IndexRange input_columns = embedding_.get_all_columns();
    embedding_.backpropagate_epilogue(rows, dembedded, {}, dembedded);
    embedding_.add_parameter_gradients(slice.index, rows.count, input_columns, dembedded,
                                       get_input_matrix(x_rows, scratch));
    if (!args_.dx) return;
    const MatrixView<T> dx = get_output_matrix(dx_rows, scratch);
    embedding_.compute_input_gradient(rows.count, input_columns, dembedded, dx);
    store_rows(dx, dx_rows);
  }

  // Backpropagates through the prior and the router, and returns the gradient of the patches' mean.
  // It and the router's hidden gradient are stored in the two matrices that follow `dlogits`.
  MatrixView<T> backpropagate_logits(IndexRange series, Index slice, const Activations& tile,
                                     MatrixView<T> dlogits) const {
    const MatrixView<T> dhidden = dlogits.get_submatrix(tile_series_, 0),
                        dmean = dhidden.get_submatrix(tile_series_, 0);
    const IndexRange hidden_columns{0, args_.router_size}, width_columns{0, D};
    for (Index i = 0, K = args_.basis_count; args_.dprior && i < series.count; i++) {
      add_array(prior_sums_.get_slice(slice, (series.first + i) % args_.channel_count * K),
                dlogits.get_pointer(i, 0), K);
    }
    router_output_.add_parameter_gradients(slice, series.count, hidden_columns, dlogits,
                                           tile.router_hidden);
    router_output_.compute_input_gradient(series.count, hidden_columns, dlogits, dhidden);
    Base::combine_matrices(dhidden, tile.router_hidden, series.count, args_.router_size,
                           [](V g, V tanh) LK_LAMBDA { return g * (1 - tanh * tanh); });
    router_input_.add_parameter_gradients(slice, series.count, width_columns, dhidden, tile.mean);
    router_input_.compute_input_gradient(series.count, width_columns, dhidden, dmean);
    return dmean;
  }

  const Index slice_count_;
  const Index stride_;  // of all scratch matrices
  const MixBackwardArgs mix_args_;
  const MixerBackward<T> mixer_;
  const DenseBackward<T> embedding_, router_input_, router_output_, projection_, widen_, narrow_;
  const PartialSums<T> prior_sums_;
  const Buffer<T> scratch_;
};

}  // namespace lk::LK_ISA
