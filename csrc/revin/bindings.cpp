// RevIN's standardization for Python.
#include "common/bindings.h"

namespace lk {

void bind_revin(py::module_& module) {
  module.def(
      "standardize_rows",
      [](Index row_count, Index length, Index divisor, double eps, bool is_float64,
         int thread_count, Address x, Address z, Address mean, Address std) {
        static const CpuKernels& kernels = *get_supported_kernels().front();
        kernels.run_revin({row_count, length, divisor, eps,
                           is_float64 ? Dtype::float64 : Dtype::float32, thread_count,
                           cast_address(x), cast_address(z), cast_address(mean),
                           cast_address(std)});
      },
      ReleaseGil());
}

}  // namespace lk
