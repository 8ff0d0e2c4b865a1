// The fused linear layer for Python.
#include "common/bindings.h"

namespace lk {
namespace {

class CpuLinear {
 public:
  CpuLinear(Index row_count, Index input_size, Index output_size, Activation activation,
            Dtype dtype, int32_t threshold, double keep_scale, const std::string& instruction_set)
      : kernels_(get_kernels_by_name(instruction_set)),
        sizes_{row_count, input_size, output_size, activation, dtype},
        dropout_{nullptr, threshold, keep_scale} {
    if (get_element_bytes(dtype) == 2)
      throw std::invalid_argument("the linear kernel has no half precision");
  }

  void forward(int thread_count, Address x, Address weight, Address bias, Address residual,
               Address seed, Address y, Address slope) const {
    kernels_.run_linear_forward({create_args(thread_count, x, weight, seed, slope),
                                 cast_address(bias), cast_address(residual), cast_address(y)});
  }

  void backward(int thread_count, Address x, Address weight, Address seed, Address slope,
                Address grad, Address dx, Address dweight, Address dbias) const {
    kernels_.run_linear_backward({create_args(thread_count, x, weight, seed, slope),
                                  cast_address(grad), cast_address(dx), cast_address(dweight),
                                  cast_address(dbias)});
  }

 private:
  LinearArgs create_args(int thread_count, Address x, Address weight, Address seed,
                         Address slope) const {
    return {sizes_,
            thread_count,
            cast_address(x),
            cast_address(weight),
            attach_dropout_seed(dropout_, seed),
            cast_address(slope)};
  }

  const CpuKernels& kernels_;
  const LinearSizes sizes_;
  const Dropout dropout_;
};

}  // namespace

void bind_linear(py::module_& module) {
  py::class_<CpuLinear>(module, "CpuLinear")
      .def(py::init<Index, Index, Index, Activation, Dtype, int32_t, double, const std::string&>())
      .def("forward", &CpuLinear::forward, ReleaseGil())
      .def("backward", &CpuLinear::backward, ReleaseGil());
}

}  // namespace lk
