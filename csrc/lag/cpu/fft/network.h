// A whole LagNet in one pass per tile of rows: the gather of its windows, RevIN, every layer, the
// inverse RevIN and the loss, and then backward while the tile is still in the cache.
#pragma once

#include <deque>

#include "cpu/row_copy.h"
#include "lag/cpu/fft/gradients.h"
#include "lag/cpu/fft/products.h"
#include "lag/network.h"

namespace lk::LK_ISA {

class FftNetwork {
  using V = Vec<float>;
  static constexpr int W = kLanes<float>;

 public:
  explicit FftNetwork(const NetworkArgs& args)
      : args_(args),
        is_training_(args.target.data),
        lookback_(args.layers.front().plan->lookback),
        horizon_(args.layers.back().plan->horizon),
        operator_count_(args.layers.front().plan->channel_count),
        row_count_(args.window_count * args.channel_count / operator_count_),
        tile_count_(ceil_div(row_count_, W)),
        staging_stride_(get_padded_stride<float>(std::max(lookback_, horizon_))),
        output_slots_(horizon_) {
    std::iota(output_slots_.begin(), output_slots_.end(), 0);
    double cycles = 0;
    for (const NetworkLayer& layer : args.layers) {
      cycles += layer.plan->get_pairs_per_channel() * layer.plan->pair_cycles;
    }
    cycles *= operator_count_ * tile_count_ * (is_training_ ? 3 : 1);
    thread_count_ = std::min<Index>(choose_thread_count(cycles, args.thread_count),
                                    operator_count_ * tile_count_);
    const Index min_slices = get_tasks_per_channel(operator_count_, thread_count_);
    slice_count_ = std::min(tile_count_, choose_slice_count(tile_count_, min_slices, 32,
                                                            operator_count_, thread_count_));
  }

  // Returns the sum of the squared errors, or nothing if the FFT would be inaccurate for a layer.
  std::optional<double> run() {
    if (!create_layers()) return std::nullopt;
    const Buffer<V> scratch(scratch_size_, thread_count_);
    for (Layer& layer : layers_) {
      layer.products.load_parameters(layer.source.parameters, scratch);
      if (is_training_) layer.gradients->load_parameters(layer.source.parameters, scratch);
    }
    prefault_pages(args_.forecast.data, operator_count_ * row_count_ * horizon_ * sizeof(float),
                   thread_count_);
    std::vector<double> errors(operator_count_ * slice_count_);
    parallel_for(errors.size(), thread_count_, [&](Index task, int thread_index) {
      errors[task] =
          run_slice(task / slice_count_, task % slice_count_, scratch.get_part(thread_index));
    });
    for (const Layer& layer : layers_) {
      if (is_training_) layer.gradients->store_gradients(scratch);
    }
    return std::accumulate(errors.begin(), errors.end(), 0.0);
  }

 private:
  struct Layer {
    Layer(const NetworkLayer& source, std::vector<PairScaling> scalings, int thread_count)
        : source(source),
          plan(*source.plan),
          scalings(std::move(scalings)),
          products(plan, 0, this->scalings.data(), thread_count) {}

    const NetworkLayer& source;
    const LagPlan& plan;
    const std::vector<PairScaling> scalings;
    FftProducts<float> products;
    std::optional<FftGradients<float>> gradients;
    // Offsets in a thread's scratch memory. The next layer's x and dx are `output` and `doutput`.
    Index x, dx, g, sums, output, doutput;
    const int32_t* output_slots;
    Index output_size;
  };

  // Also lays out the scratch memory, which starts with the FFT's workspace.
  bool create_layers() {
    Index max_fft_size = 0;
    for (const NetworkLayer& source : args_.layers) {
      const LagPlan& plan = *source.plan;
      const int thread_count = thread_count_;
      Layer& layer = layers_.emplace_back(
          source, measure_scalings<float>(plan, source.parameters, source.gradients, thread_count),
          thread_count);
      for (const PairScaling& scaling : layer.scalings) {
        if (scaling.needs_direct) return false;
      }
      if (is_training_) {
        layer.gradients.emplace(plan, 0, source.gradients, layer.scalings.data(), thread_count,
                                slice_count_);
      }
      max_fft_size = std::max(max_fft_size, plan.fft.size);
    }
    const auto allocate = [&](Index size) {
      return std::exchange(scratch_size_, scratch_size_ + size);
    };
    allocate(4 * max_fft_size);
    y_ = allocate(2 * max_fft_size), staging_ = allocate(staging_stride_);
    zeroed_start_ = scratch_size_;
    Index output = allocate(horizon_), doutput = allocate(horizon_), output_size = horizon_;
    const int32_t* output_slots = output_slots_.data();
    for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
      const LagPlan& plan = layer->plan;
      const Index inputs = plan.maps_in * plan.input_layout.size;
      layer->x = allocate(inputs), layer->dx = allocate(is_training_ * inputs);
      // Backward turns each slope into the gradient before the activation, in place.
      layer->g = allocate(is_training_ * plan.maps_out * plan.output_layout.size);
      layer->sums = allocate(is_training_ * plan.get_gradient_size());
      layer->output = std::exchange(output, layer->x);
      layer->doutput = std::exchange(doutput, layer->dx);
      layer->output_size = std::exchange(output_size, plan.input_layout.size);
      layer->output_slots = std::exchange(output_slots, plan.input_layout.slots.data());
    }
    return true;
  }

  double run_slice(Index channel, Index slice, V* scratch) const {
    fill_zeros(scratch + zeroed_start_, scratch_size_ - zeroed_start_);  // padding and sums
    for (const Layer& layer : layers_) {
      if (!is_training_) break;
      fill_zeros(layer.gradients->get_totals(slice, channel), layer.plan.get_gradient_size());
    }
    const Index first = tile_count_ * slice / slice_count_;
    const Index end = tile_count_ * (slice + 1) / slice_count_;
    double squared_error = 0;
    for (Index tile = first; tile < end; tile++) {
      const Statistics statistics = load_history(channel, tile, scratch);
      for (const Layer& layer : layers_) run_forward(layer, channel, scratch);
      if (!is_training_) {
        store_forecast(channel, tile, statistics, scratch);
        continue;
      }
      squared_error += compute_loss(channel, tile, statistics, scratch);
      const bool must_flush =
          tile + 1 == end || (tile + 1 - first) % FftGradients<float>::kTilesPerFlush == 0;
      for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
        run_backward(*layer, channel, scratch);
        if (!must_flush) continue;
        flush_lane_sums<float>(scratch + layer->sums, layer->plan.get_gradient_size(),
                               layer->gradients->get_totals(slice, channel));
      }
    }
    return squared_error;
  }

  struct Statistics {
    V mean, deviation;
  };

  Index count_rows(Index tile) const { return std::min<Index>(W, row_count_ - tile * W); }

  // Copies a tile's rows of `tensor` to the staging matrix. A shared operator's rows run over the
  // channels of each window in turn.
  TensorRows gather_rows(const StridedTensor<3>& tensor, Index length, Index channel, Index tile,
                         V* scratch) const {
    const MatrixView<float> staging{reinterpret_cast<float*>(scratch + staging_), staging_stride_};
    const Index rows_per_window = args_.channel_count / operator_count_, count = count_rows(tile);
    const auto [window_stride, channel_stride, step_stride] = tensor.strides;
    for (Index i = 0; i < count;) {
      const Index window = (tile * W + i) / rows_per_window, row = (tile * W + i) % rows_per_window;
      const Index index = args_.window_indices ? args_.window_indices[window] : window;
      const Index run = std::min(count - i, rows_per_window - row);
      copy_rows(
          {tensor.data, Dtype::float32, index * window_stride + (channel + row) * channel_stride,
           run, length, channel_stride, step_stride},
          staging.get_submatrix(i, 0));
      i += run;
    }
    return {staging.data, Dtype::float32, 0, count, length, staging_stride_};
  }

  // In two levels, so that the terms after a spike are not lost to rounding.
  template <class Term>
  static LK_INLINE V sum_terms(const std::vector<int32_t>& slots, Term get_term) {
    V total{};
    for (size_t start = 0; start < slots.size(); start += 32) {
      V sum{};
      for (size_t i = start; i < std::min(start + 32, slots.size()); i++) sum += get_term(slots[i]);
      total += sum;
    }
    return total;
  }

  Statistics load_history(Index channel, Index tile, V* scratch) const {
    const TensorRows rows = gather_rows(args_.history, lookback_, channel, tile, scratch);
    const std::vector<int32_t>& slots = layers_.front().plan.input_layout.slots;
    V* x = scratch + layers_.front().x;
    load_columns<float>(rows, [&](Index l, V value) LK_LAMBDA { x[slots[l]] = value; });
    // The second mean corrects the rounding error of the first, at any level of the series.
    const float count = lookback_;
    const V mean = sum_terms(slots, [=](int32_t i) { return x[i]; }) / count;
    const V correction = sum_terms(slots, [=](int32_t i) { return x[i] -= mean; }) / count;
    const V squares = sum_terms(slots, [=](int32_t i) { return x[i] -= correction, x[i] * x[i]; });
    V deviation;
    for (int i = 0; i < W; i++)
      deviation[i] = std::sqrt(squares[i] * args_.variance_scale + args_.eps);
    const V reciprocal = 1 / deviation;
    for (const int32_t slot : slots) x[slot] *= reciprocal;
    return {mean + correction, deviation};
  }

  void run_forward(const Layer& layer, Index channel, V* scratch) const {
    PrefetchQueue no_prefetch;
    for (Index m = 0; m < layer.plan.maps_out; m++) {
      layer.products.compute_map(channel, m, scratch + layer.x, scratch + y_, scratch, no_prefetch);
      V* slope = is_training_ ? scratch + layer.g + m * layer.plan.output_layout.size : nullptr;
      layer.products.apply_activation(scratch + y_, scratch + layer.output + m * layer.output_size,
                                      layer.output_slots, slope);
    }
  }

  void store_forecast(Index channel, Index tile, Statistics statistics, const V* scratch) const {
    const Index stride = operator_count_ * horizon_;
    store_columns<float>(
        {args_.forecast.data, Dtype::float32, tile * W * stride + channel * horizon_,
         count_rows(tile), horizon_, stride},
        [=, y = scratch + layers_.back().output](Index h) {
          return y[h] * statistics.deviation + statistics.mean;
        });
  }

  // Returns the tile's sum of squared errors, and stores the gradient of their overall mean.
  double compute_loss(Index channel, Index tile, Statistics statistics, V* scratch) const {
    const V* y = scratch + layers_.back().output;
    V *dy = scratch + layers_.back().doutput, squares{}, weight{};
    for (Index i = 0; i < count_rows(tile); i++) weight[i] = 1;
    const V scale = statistics.deviation * float(2.0 / (operator_count_ * row_count_ * horizon_));
    load_columns<float>(gather_rows(args_.target, horizon_, channel, tile, scratch),
                        [&](Index h, V target) LK_LAMBDA {
                          const V error =
                              (y[h] * statistics.deviation + statistics.mean - target) * weight;
                          squares += error * error, dy[h] = error * scale;
                        });
    return sum_lanes(squares);
  }

  void run_backward(const Layer& layer, Index channel, V* scratch) const {
    const LagPlan& plan = layer.plan;
    const Index input_size = plan.input_layout.size, pair_size = plan.get_pair_size();
    V *dx = scratch + layer.dx, *sums = scratch + layer.sums;
    fill_zeros(dx, plan.maps_in * input_size);
    PrefetchQueue no_prefetch;
    for (Index m = 0; m < plan.maps_out; m++) {
      V* g = scratch + layer.g + m * plan.output_layout.size;
      V* bias_sums = sums + plan.get_pairs_per_channel() * pair_size + m * plan.output_layout.size;
      const V* doutput = scratch + layer.doutput + m * layer.output_size;
      for (Index h = 0; h < plan.horizon; h++) {
        const int32_t slot = plan.output_layout.slots[h];
        bias_sums[slot] += g[slot] = apply_slope(doutput[layer.output_slots[h]], g[slot]);
      }
      for (Index n = 0; n < plan.maps_in; n++) {
        layer.gradients->accumulate_pair(channel, m, n, scratch + layer.x + n * input_size, g,
                                         dx + n * input_size, &layer != &layers_.front(),
                                         sums + (m * plan.maps_in + n) * pair_size, scratch,
                                         no_prefetch);
      }
    }
  }

  const NetworkArgs& args_;
  const bool is_training_;
  const Index lookback_, horizon_;
  const Index operator_count_;          // 1, or one for each channel
  const Index row_count_, tile_count_;  // of one operator
  const Index staging_stride_;
  std::vector<int32_t> output_slots_;  // the identity
  int thread_count_;
  Index slice_count_;
  std::deque<Layer> layers_;
  Index scratch_size_ = 0, y_, staging_, zeroed_start_;  // in vectors
};

}  // namespace lk::LK_ISA
