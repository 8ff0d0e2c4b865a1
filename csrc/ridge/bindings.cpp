// The ridge kernels for Python.
#include "common/bindings.h"

#include "ridge/task.h"

namespace lk {
namespace {

// Backward passes null for gram, alphas and out; see RidgeArgs.
class RidgePlan {
 public:
  RidgePlan(Index gram_count, Index penalty_count, int feature_count, Index target_count,
            bool has_alphas_per_gram, Dtype dtype, const std::string& instruction_set,
            std::optional<RidgeRoute> route)
      : kernels_(get_kernels_by_name(instruction_set)),
        sizes_{gram_count, penalty_count, feature_count, target_count, has_alphas_per_gram, dtype},
        route_(route) {}

  // Returns whether all of `out` is finite.
  bool solve_on_cpu(int thread_count, Address gram, Address rhs, Address alphas, Address out,
                    Address interleaved_out, Address factors) const {
    if (is_empty()) return true;
    kernels_.run_ridge(create_args(gram, rhs, alphas, out, interleaved_out, factors), route_,
                       thread_count);
    return !out ||
           (sizes_.dtype == Dtype::float64 ? is_finite<double>(out) : is_finite<float>(out));
  }

 private:
  bool is_empty() const {
    return sizes_.get_system_count() * sizes_.feature_count * sizes_.target_count == 0;
  }

  RidgeArgs create_args(Address gram, Address rhs, Address alphas, Address out,
                        Address interleaved_out, Address factors) const {
    return {sizes_,
            cast_address(gram),
            cast_address(rhs),
            cast_address(alphas),
            cast_address(out),
            cast_address(interleaved_out),
            cast_address(factors)};
  }

  // Back substitution propagates any non-finite value to a solution's first row.
  template <class T>
  bool is_finite(Address out) const {
    const T* row = static_cast<T*>(cast_address(out));
    for (Index remaining = sizes_.get_system_count(); remaining > 0;
         remaining--, row += sizes_.feature_count * sizes_.target_count) {
      if (!std::all_of(row, row + sizes_.target_count, [](T x) { return std::isfinite(x); }))
        return false;
    }
    return true;
  }

  const CpuKernels& kernels_;
  const RidgeSizes sizes_;
  const std::optional<RidgeRoute> route_;
};

}  // namespace

void bind_ridge(py::module_& module) {
  py::enum_<RidgeRoute>(module, "RidgeRoute")
      .value("lanes", RidgeRoute::lanes)
      .value("blocked", RidgeRoute::blocked)
      .value("together", RidgeRoute::together);
  py::class_<RidgePlan>(module, "RidgePlan")
      .def(py::init<Index, Index, int, Index, bool, Dtype, const std::string&,
                    std::optional<RidgeRoute>>())
      .def("solve_on_cpu", &RidgePlan::solve_on_cpu, ReleaseGil());
  module.def("get_cuda_ridge_workspace_size", &Cholesky<ScalarTraits<float>>::get_workspace_size);
}

}  // namespace lk
