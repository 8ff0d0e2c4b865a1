// The channel adaptation for Python.
#include "common/bindings.h"

namespace lk {
namespace {

class CpuAdaptation {
 public:
  CpuAdaptation(Index row_count, Index channel_count, Index basis_count, Index rank,
                Index output_size, Dtype dtype, const std::string& instruction_set)
      : kernels_(get_kernels_by_name(instruction_set)),
        sizes_{row_count, channel_count, basis_count, rank, output_size, dtype} {
    if (get_element_bytes(dtype) == 2)
      throw std::invalid_argument("the adaptation kernel has no half precision");
  }

  void forward(int thread_count, Address projected, Address weights, Address up, Address y) const {
    kernels_.run_adaptation_forward({sizes_, thread_count, cast_address(projected),
                                     cast_address(weights), cast_address(up), cast_address(y),
                                     nullptr, nullptr, nullptr});
  }

  void backward(int thread_count, Address projected, Address weights, Address up, Address grad,
                Address dprojected, Address dweights, Address dup) const {
    kernels_.run_adaptation_backward(
        {sizes_, thread_count, cast_address(projected), cast_address(weights), cast_address(up),
         cast_address(grad), cast_address(dprojected), cast_address(dweights), cast_address(dup)});
  }

 private:
  const CpuKernels& kernels_;
  const AdaptationSizes sizes_;
};

}  // namespace

void bind_adaptation(py::module_& module) {
  py::class_<CpuAdaptation>(module, "CpuAdaptation")
      .def(py::init<Index, Index, Index, Index, Index, Dtype, const std::string&>())
      .def("forward", &CpuAdaptation::forward, ReleaseGil())
      .def("backward", &CpuAdaptation::backward, ReleaseGil());
}

}  // namespace lk
