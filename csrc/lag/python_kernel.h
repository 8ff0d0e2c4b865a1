// The lag op's CPU `Kernel` (lagkernels/ops/common/interfaces.py). It takes torch tensors, because
// unpacking them in Python would take longer than a small call's arithmetic.
#pragma once

#include "common/bindings.h"
#include "common/dlpack.h"

namespace lk {

class PythonLagKernel {
 public:
  // `plan_owner` keeps `plan` alive.
  PythonLagKernel(const CpuKernels& kernels, const LagPlan& plan, py::object plan_owner,
                  Index row_count, py::object allocate_output, py::object on_fallback)
      : torch_(TorchApi::get_instance()),
        kernels_(kernels),
        plan_(plan),
        input_sizes_{row_count, plan.channel_count, plan.maps_in, plan.lookback},
        output_sizes_{row_count, plan.channel_count, plan.maps_out, plan.horizon},
        plan_owner_(std::move(plan_owner)),
        allocate_output_(std::move(allocate_output)),
        on_fallback_(std::move(on_fallback)) {}

  // (tensors, save) -> (y, slope)
  py::object run_forward(CallArguments arguments) const {
    const bool saves_slope =
        plan_.activation != Activation::none && PyObject_IsTrue(arguments[1].ptr());
    const py::object y = check_result(PyObject_CallNoArgs(allocate_output_.ptr()));
    const py::object slope = saves_slope ? torch_.allocate_like(y) : py::none();
    Copies copies;
    run_kernel(kernels_.run_lag_forward,
               {read_inputs(arguments.get_items(0), copies), read_tensor(y, output_sizes_, copies),
                read_tensor(slope, output_sizes_, copies)});
    return check_result(PyTuple_Pack(2, y.ptr(), slope.ptr()));
  }

  // (grad, tensors, slope, needs) -> gradients
  py::object run_backward(CallArguments arguments) const {
    const CallArguments tensors = arguments.get_items(1), needs = arguments.get_items(3);
    py::tuple gradients(kTensorCount);
    void* addresses[kTensorCount] = {};
    for (int i = 0; i < kTensorCount; i++) {
      py::object gradient = py::none();
      if (PyObject_IsTrue(needs[i].ptr())) {
        gradient = torch_.allocate_like(tensors[i]);
        addresses[i] = torch_.read_metadata(gradient).get_address();
      }
      PyTuple_SET_ITEM(gradients.ptr(), i, gradient.release().ptr());
    }
    Copies copies;
    LagBackwardArgs args{
        read_inputs(tensors, copies),
        read_tensor(arguments[0], output_sizes_, copies),
        create_tensor<4>(Address(read_contiguous(arguments[2], copies).get_address()), {},
                         output_sizes_),
        create_tensor<4>(Address(addresses[0]), {}, input_sizes_),
        {addresses[1], addresses[2], addresses[3], addresses[4]}};
    args.parameters.bias = nullptr;
    run_kernel(kernels_.run_lag_backward, args);
    return gradients;
  }

 private:
  static constexpr int kTensorCount = 5;  // x, k, alpha, beta and bias

  using Sizes = std::array<Index, 4>;
  using Copies = std::vector<py::object>;  // owns converted arguments while the kernel runs

  template <class Args>
  void run_kernel(bool (*kernel)(const LagPlan&, const Args&), const Args& args) const {
    bool has_fallen_back;
    {
      const py::gil_scoped_release release;
      has_fallen_back = kernel(plan_, args);
    }
    if (has_fallen_back) on_fallback_();
  }

  // Returns zeros for None.
  TensorMetadata read_contiguous(py::handle tensor, Copies& copies) const {
    if (tensor.is_none()) return {};
    const TensorMetadata metadata = torch_.read_metadata(tensor);
    if (metadata.is_contiguous()) return metadata;
    return torch_.read_metadata(copies.emplace_back(tensor.attr("contiguous")()));
  }

  // Copies `tensor` only if it has no view with the axes `sizes`, or has torch's negative bit.
  LagTensor read_tensor(py::handle tensor, const Sizes& sizes, Copies& copies) const {
    TensorMetadata metadata = tensor.is_none() ? TensorMetadata{} : torch_.read_metadata(tensor);
    Strides<4> strides;
    if (!metadata.is_contiguous()) {
      if (!torch_.is_negated(tensor)) strides = metadata.find_view_strides(sizes);
      if (!strides) metadata = read_contiguous(tensor, copies);
    }
    return create_tensor<4>(Address(metadata.get_address()), strides, sizes);
  }

  LagArgs read_inputs(CallArguments tensors, Copies& copies) const {
    const TensorMetadata k = read_contiguous(tensors[1], copies);
    const auto read_parameter = [&](int index) {
      const TensorMetadata metadata = read_contiguous(tensors[index], copies);
      if (metadata.data && metadata.get_dtype_id() != k.get_dtype_id()) {
        throw py::type_error(py::str("the parameters are {} and {}; expected one dtype")
                                 .format(tensors[1].attr("dtype"), tensors[index].attr("dtype")));
      }
      return metadata.get_address();
    };
    return {input_sizes_[0],
            torch_.get_thread_count(),
            k.bit_count == 16,
            read_tensor(tensors[0], input_sizes_, copies),
            {k.get_address(), read_parameter(2), read_parameter(3), read_parameter(4)}};
  }

  const TorchApi& torch_;
  const CpuKernels& kernels_;
  const LagPlan& plan_;
  const Sizes input_sizes_, output_sizes_;
  const py::object plan_owner_, allocate_output_, on_fallback_;
};

}  // namespace lk
