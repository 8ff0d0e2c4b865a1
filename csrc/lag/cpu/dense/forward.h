// The dense route's forward pass: y = activation(bias + x W), a block of rows at a time.
#pragma once

#include "lag/cpu/dense/pass.h"

namespace lk::LK_ISA {

template <class T>
class DenseForward : DensePass<T> {
  using Base = DensePass<T>;
  using Base::block_rows_, Base::input_stride_, Base::input_size_, Base::output_stride_,
      Base::output_size_;
  using Base::plan_, Base::slice_count_, Base::thread_count_, Base::W;
  using typename Base::RowBlock;

 public:
  DenseForward(const LagPlan& plan, const LagForwardArgs& args, int thread_count)
      : Base(plan, args.parameters, args.row_count, thread_count), args_(args) {}

  void run() const {
    const Buffer<T> scratch(this->get_parameters_size() +
                                (1 + input_size_ + 2 * block_rows_) * output_stride_ +
                                block_rows_ * input_stride_,
                            thread_count_);
    this->prefault_output(args_.y);
    this->prefault_output(args_.slope);
    parallel_for(
        plan_.channel_count * slice_count_, thread_count_, [&](Index task, int thread_index) {
          run_slice(task / slice_count_, task % slice_count_, scratch.get_part(thread_index));
        });
  }

 private:
  void run_slice(Index channel, Index slice, T* scratch) const {
    T* bias = scratch + this->get_parameters_size();
    const MatrixView<T> matrix{bias + output_stride_, output_stride_};
    // Contiguous short rows overlap, so they cannot accumulate over several depth chunks.
    const MatrixView<T> y_scratch =
        input_size_ <= kMaxDepth
            ? this->get_scratch_matrix(matrix.get_pointer(input_size_, 0), output_size_)
            : matrix.get_submatrix(input_size_, 0);
    const MatrixView<T> slope_scratch{matrix.get_pointer(input_size_ + block_rows_, 0),
                                      y_scratch.row_stride};
    const MatrixView<T> x_scratch =
        this->get_scratch_matrix(matrix.get_pointer(input_size_ + 2 * block_rows_, 0), input_size_);
    fill_zeros(bias, output_stride_);
    if (const T* biases = static_cast<T*>(args_.parameters.bias)) {
      std::copy_n(biases + channel * output_size_, output_size_, bias);
    }
    this->template build_matrix<true>(this->copy_parameters(channel, scratch), matrix);

    this->for_each_block(channel, slice, [&](RowBlock block) {
      const MatrixView<const T> x =
          this->load_block(args_.x, block, plan_.maps_in, plan_.lookback, x_scratch);
      const TensorRows output_rows = this->get_rows(args_.y, block, output_size_),
                       slopes = this->get_rows(args_.slope, block, output_size_);
      const MatrixView<T> y = get_output_matrix(output_rows, y_scratch);
      const GemmArgs<T> product{x, matrix, {bias, 0}, y, block.count, input_size_};
      if (plan_.activation == Activation::none && this->try_multiply_to_rows(product, output_rows))
        return;
      multiply_matrices<T>(product, output_size_);
      this->activate_and_store(y, output_rows, slope_scratch, slopes);
    });
  }

  const LagForwardArgs& args_;
};

}  // namespace lk::LK_ISA
