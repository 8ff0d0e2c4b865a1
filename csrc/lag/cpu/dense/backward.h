// The dense route's backward pass: dx = g W' and dW = x' g for each block of rows. Every
// kBlocksPerFlush blocks, dW is reduced to the gradients of k, alpha and beta.
#pragma once

#include "lag/cpu/dense/pass.h"

namespace lk::LK_ISA {

template <class T>
class DenseBackward : DensePass<T> {
  using Base = DensePass<T>;
  using Base::block_rows_, Base::input_stride_, Base::input_size_, Base::output_stride_,
      Base::output_size_;
  using Base::plan_, Base::slice_count_, Base::thread_count_, Base::W;
  using typename Base::ChannelParameters, typename Base::RowBlock, typename Base::V;

 public:
  DenseBackward(const LagPlan& plan, const LagBackwardArgs& args, int thread_count)
      : Base(plan, args.parameters, args.row_count, thread_count),
        args_(args),
        needs_matrix_gradient_(args.gradients.k || args.gradients.alpha || args.gradients.beta),
        beta_start_(plan.get_pairs_per_channel() * plan.get_lag_count()),
        alpha_start_(beta_start_ + plan.get_pairs_per_channel() * plan.lookback),
        bias_start_(alpha_start_ + plan.get_pairs_per_channel() * plan.horizon),
        channel_size_(bias_start_ + output_size_),
        totals_(plan.channel_count * channel_size_, slice_count_) {}

  void run() const {
    const Buffer<T> scratch(this->get_parameters_size() +
                                (1 + output_size_ + block_rows_) * input_stride_ +
                                (input_size_ + 1 + block_rows_) * output_stride_ + block_rows_,
                            thread_count_);
    this->prefault_output(args_.dx);
    parallel_for(
        plan_.channel_count * slice_count_, thread_count_, [&](Index task, int thread_index) {
          run_slice(task / slice_count_, task % slice_count_, scratch.get_part(thread_index));
        });
    parallel_for(plan_.channel_count, thread_count_, [&](Index channel, int) {
      auto store_gradient = [&](void* gradient, Index start, Index end) {
        if (!gradient) return;
        const Index size = end - start;
        std::copy_n(totals_.reduce_range(channel * channel_size_ + start, size), size,
                    static_cast<T*>(gradient) + channel * size);
      };
      store_gradient(args_.gradients.k, 0, beta_start_);
      store_gradient(args_.gradients.beta, beta_start_, alpha_start_);
      store_gradient(args_.gradients.alpha, alpha_start_, bias_start_);
      store_gradient(args_.gradients.bias, bias_start_, channel_size_);
    });
  }

 private:
  static constexpr Index kBlocksPerFlush = 32;  // bounds the rounding error of dW

  void run_slice(Index channel, Index slice, T* scratch) const {
    const ChannelParameters parameters = this->copy_parameters(channel, scratch);
    T* zeros = scratch + this->get_parameters_size();
    const MatrixView<T> matrix{zeros + input_stride_, input_stride_};
    const MatrixView<T> x_scratch =
        this->get_scratch_matrix(matrix.get_pointer(output_size_, 0), input_size_);
    // Contiguous short rows overlap, so they cannot accumulate over several depth chunks.
    const MatrixView<T> dx_scratch =
        output_size_ <= kMaxDepth ? x_scratch : matrix.get_submatrix(output_size_, 0);
    // The bias is an extra input with value 1, so its gradient is an extra row of dW.
    const MatrixView<T> sums{matrix.get_pointer(output_size_ + block_rows_, 0), output_stride_},
        bias_sums = sums.get_submatrix(input_size_, 0);
    const MatrixView<T> grad_scratch =
        this->get_scratch_matrix(bias_sums.get_pointer(1, 0), output_size_);
    const MatrixView<T> ones{bias_sums.get_pointer(1 + block_rows_, 0), 0};
    double* totals = totals_.get_slice(slice, channel * channel_size_);
    fill_zeros(totals, channel_size_);
    fill_zeros(zeros, input_stride_);
    fill_zeros(sums.data, (input_size_ + 1 + block_rows_) * output_stride_);
    std::fill_n(ones.data, block_rows_, T(1));
    if (args_.dx.data) this->template build_matrix<false>(parameters, matrix);

    Index block_count = 0;
    this->for_each_block(channel, slice, [&](RowBlock block) {
      if (++block_count % kBlocksPerFlush == 0) {
        add_parameter_gradients(parameters, sums, totals);
        fill_zeros(sums.data, (input_size_ + 1) * output_stride_);
      }
      const MatrixView<T> g =
          this->load_block(args_.grad, block, plan_.maps_out, plan_.horizon, grad_scratch, true);
      if (args_.slope.data) apply_slopes(g, this->get_rows(args_.slope, block, output_size_));
      if (needs_matrix_gradient_) {
        const MatrixView<const T> x =
            this->load_block(args_.x, block, plan_.maps_in, plan_.lookback, x_scratch);
        multiply_matrices<T>({x.get_transpose(), g, sums, sums, input_size_, block.count},
                             output_size_);
      }
      if (args_.gradients.bias) {
        multiply_matrices<T>({ones, g, bias_sums, bias_sums, 1, block.count}, output_size_);
      }
      if (args_.dx.data) {
        const TensorRows output_rows = this->get_rows(args_.dx, block, input_size_);
        const MatrixView<T> dx = get_output_matrix(output_rows, dx_scratch);
        const GemmArgs<T> product{g, matrix, {zeros, 0}, dx, block.count, output_size_};
        if (this->try_multiply_to_rows(product, output_rows)) return;
        multiply_matrices<T>(product, input_size_);
        store_rows(dx, output_rows);
      }
    });
    add_parameter_gradients(parameters, sums, totals);
  }

  // Returns the sum that add_term(i, sum) accumulates for i in [first, end).
  template <class AddTerm>
  static LK_INLINE V sum_terms(Index first, Index end, AddTerm add_term) {
    V total{};
    while (first < end) {
      V sum[1][1] = {};
      accumulate_steps(std::min(end - first, kMaxDepth), sum,
                       [&](auto& sum) LK_LAMBDA { add_term(first++, sum[0][0]); });
      total += sum[0][0];
    }
    return total;
  }

  static LK_INLINE void add_lanes(double* totals, Index count, V values) {
    T terms[W];
    store_vector(terms, values);
    if (count >= W) return add_array(totals, terms, W);
    LK_UNROLL for (int i = 0; i < W - 1; i++) {
      if (i >= count) break;
      totals[i] += terms[i];
    }
  }

  // Each gradient is summed in registers: adding rows to a shifting window of dk would stall on
  // store forwarding. Vectors extend beyond a pair's entries, and those lanes are masked.
  void add_parameter_gradients(const ChannelParameters& parameters, const MatrixView<T> sums,
                               double* totals) const {
    const Index L = plan_.lookback, H = plan_.horizon, lag_count = plan_.get_lag_count();
    add_array(totals + bias_start_, sums.get_pointer(input_size_, 0), output_size_);
    if (!needs_matrix_gradient_) return;
    using Integer = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    Vec<Integer> lanes;
    LK_UNROLL for (int i = 0; i < W; i++) lanes[i] = i;
    const auto mask_outputs = [=](Index h, V terms) LK_LAMBDA {
      return lanes + Integer(h) < Integer(H) ? terms : V{};
    };
    for (Index m = 0, pair = 0; m < plan_.maps_out; m++) {
      for (Index n = 0; n < plan_.maps_in; n++, pair++) {
        const auto factors = this->get_pair(parameters, m, n);
        const auto load_entries =
            [entries = sums.get_pointer(n * L, m * H), stride = sums.row_stride](Index l, Index h)
                LK_LAMBDA { return load_vector(entries + l * stride + h); };
        for (Index h = 0; h < H; h += W) {
          add_lanes(totals + alpha_start_ + pair * H + h, H - h,
                    sum_terms(0, L, [&](Index l, V& sum) LK_LAMBDA {
                      sum += load_entries(l, h) * load_vector(factors.diagonal + h - l) *
                             factors.beta[l];
                    }));
        }
        for (Index l = 0; l < L; l++) {
          totals[beta_start_ + pair * L + l] +=
              sum_lanes(sum_terms(0, ceil_div(H, W), [&](Index i, V& sum) LK_LAMBDA {
                const Index h = i * W;
                sum += mask_outputs(h, load_entries(l, h) * load_vector(factors.diagonal + h - l) *
                                           load_vector(factors.alpha + h));
              }));
        }
        for (Index lag = 0; lag < lag_count; lag += W) {
          const Index first = std::max<Index>(L - W - lag, 0), end = std::min(L, lag_count - lag);
          add_lanes(totals + pair * lag_count + lag, lag_count - lag,
                    sum_terms(first, end, [&](Index l, V& sum) LK_LAMBDA {
                      const Index h = lag - (L - 1) + l;
                      sum += mask_outputs(
                          h, load_entries(l, h) * load_vector(factors.alpha + h) * factors.beta[l]);
                    }));
        }
      }
    }
  }

  const LagBackwardArgs& args_;
  const bool needs_matrix_gradient_;
  const Index beta_start_, alpha_start_, bias_start_;  // in a channel's totals, after dk
  const Index channel_size_;
  const PartialSums<double> totals_;
};

}  // namespace lk::LK_ISA
