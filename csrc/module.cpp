// lagkernels._native. It does not link to torch, so one build works with every torch version.
#include "common/bindings.h"

namespace lk {

std::map<std::string, std::string> get_cuda_headers();  // CMakeLists.txt generates it

}  // namespace lk

PYBIND11_MODULE(_native, module) {
  using namespace lk;
  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("gelu", Activation::gelu)
      .value("relu", Activation::relu);
  module.def("get_instruction_sets", [] {
    std::vector<std::string> names;
    for (const CpuKernels* kernels : get_supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("get_cuda_headers", &get_cuda_headers);
  module.def("choose_block_fft", &choose_block_fft);
#ifdef LK_OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
  bind_adaptation(module);
  bind_conv(module);
  bind_cuda_launch(module);
  bind_encoder(module);
  bind_lag(module);
  bind_linear(module);
  bind_mix(module);
  bind_revin(module);
  bind_ridge(module);
  bind_signature(module);
}
