// The causal convolution's kernels for Python.
#include "common/bindings.h"

namespace lk {
namespace {

class CpuConv {
 public:
  CpuConv(Index channel_count, Index length, Index tap_count, Dtype dtype,
          const std::string& instruction_set, std::optional<ConvRoute> route)
      : kernels_(get_kernels_by_name(instruction_set)),
        plan_(channel_count, length, tap_count, dtype, route) {}

  // Returns whether the FFT would be inaccurate for a filter, so that direct sums ran.
  bool run_pass(Index row_count, int thread_count, bool is_backward, const Strides<3>& x_strides,
                const Strides<3>& grad_strides, Address x, Address grad, Address k, Address bias,
                Address result, Address dk, Address dbias) const {
    const std::array<Index, 3> sizes{0, plan_.channel_count, plan_.length};
    return kernels_.run_conv(
        plan_, {row_count, thread_count, is_backward, create_tensor<3>(x, x_strides, sizes),
                create_tensor<3>(grad, grad_strides, sizes), create_tensor<3>(result, {}, sizes),
                cast_address(k), cast_address(bias), cast_address(dk), cast_address(dbias)});
  }

 private:
  const CpuKernels& kernels_;
  const ConvPlan plan_;
};

}  // namespace

void bind_conv(py::module_& module) {
  py::enum_<ConvRoute>(module, "ConvRoute")
      .value("fft", ConvRoute::fft)
      .value("direct", ConvRoute::direct);
  py::class_<CpuConv>(module, "CpuConv")
      .def(py::init<Index, Index, Index, Dtype, const std::string&, std::optional<ConvRoute>>())
      .def("run_pass", &CpuConv::run_pass, ReleaseGil());
}

}  // namespace lk
