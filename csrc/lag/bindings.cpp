// The lag kernels for Python.
#include "lag/python_kernel.h"

namespace lk {
namespace {

template <py::object (PythonLagKernel::*Method)(CallArguments) const>
py::object call_kernel_method(py::handle capsule, CallArguments arguments) {
  return (static_cast<PythonLagKernel*>(PyCapsule_GetPointer(capsule.ptr(), nullptr))->*Method)(
      arguments);
}

class CpuLag {
 public:
  CpuLag(Index channel_count, Index maps_in, Index maps_out, Index lookback, Index horizon,
         Activation activation, Dtype dtype, const std::string& instruction_set,
         std::optional<LagRoute> route)
      : kernels_(get_kernels_by_name(instruction_set)),
        plan_({channel_count, maps_in, maps_out, lookback, horizon}, activation, dtype, route) {}

  // See _native.pyi.
  py::tuple create_kernel_functions(Index row_count, py::object allocate_output,
                                    py::object on_fallback) const {
    const py::capsule kernel(new PythonLagKernel(kernels_, plan_, py::cast(this), row_count,
                                                 allocate_output, on_fallback),
                             [](void* kernel) { delete static_cast<PythonLagKernel*>(kernel); });
    return py::make_tuple(
        create_fast_function<call_kernel_method<&PythonLagKernel::run_forward>>("forward", kernel),
        create_fast_function<call_kernel_method<&PythonLagKernel::run_backward>>("backward",
                                                                                 kernel));
  }

  // See lag/network.h. `addresses` has four parameters for each layer, then their gradients.
  static std::optional<double> run_network(
      const std::vector<const CpuLag*>& layers, const std::vector<Address>& addresses,
      Index window_count, Index channel_count, int thread_count, float variance_scale, float eps,
      Address window_indices, Address history, const std::array<Index, 3>& history_strides,
      Address target, const std::array<Index, 3>& target_strides, Address forecast) {
    NetworkArgs args{{},
                     window_count,
                     channel_count,
                     thread_count,
                     static_cast<const int64_t*>(cast_address(window_indices)),
                     {cast_address(history), history_strides},
                     {cast_address(target), target_strides},
                     {cast_address(forecast), {}},
                     variance_scale,
                     eps};
    const auto get_parameters = [&](size_t i) -> LagParameters {
      return {cast_address(addresses.at(i)), cast_address(addresses.at(i + 1)),
              cast_address(addresses.at(i + 2)), cast_address(addresses.at(i + 3))};
    };
    for (size_t i = 0; i < layers.size(); i++) {
      args.layers.push_back(
          {&layers[i]->plan_, get_parameters(4 * i), get_parameters(4 * (layers.size() + i))});
    }
    return layers.at(0)->kernels_.run_lag_network(args);
  }

 private:
  const CpuKernels& kernels_;
  const LagPlan plan_;
};

}  // namespace

void bind_lag(py::module_& module) {
  py::enum_<LagRoute>(module, "LagRoute")
      .value("fft", LagRoute::fft)
      .value("dense", LagRoute::dense)
      .value("thin", LagRoute::thin);
  py::class_<CpuLag>(module, "CpuLag")
      .def(py::init<Index, Index, Index, Index, Index, Activation, Dtype, const std::string&,
                    std::optional<LagRoute>>())
      .def("create_kernel_functions", &CpuLag::create_kernel_functions)
      .def_static("run_network", &CpuLag::run_network, ReleaseGil());
}

}  // namespace lk
