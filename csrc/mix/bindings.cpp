// The mixer's kernels for Python.
#include "common/bindings.h"

namespace lk {
namespace {

class CpuMix {
 public:
  CpuMix(Index row_count, Index basis_count, Index patch_count, Index width, Dtype dtype,
         int32_t threshold, double keep_scale, const std::string& instruction_set)
      : kernels_(get_kernels_by_name(instruction_set)),
        sizes_{row_count, basis_count, patch_count, width, dtype},
        dropout_{nullptr, threshold, keep_scale} {}

  void forward(int thread_count, bool has_half_parameters, Address values,
               const Strides<3>& strides, Address logits, Address bases, Address seed,
               Address out) const {
    kernels_.run_mix_forward(
        {create_args(thread_count, has_half_parameters, create_patch_tensor(values, strides),
                     logits, bases, seed),
         create_patch_tensor(out)});
  }

  void backward(int thread_count, bool has_half_parameters, Address values,
                const Strides<3>& strides, Address grad, const Strides<3>& grad_strides,
                Address logits, Address bases, Address seed, Address dvalues, Address dlogits,
                Address dbases) const {
    kernels_.run_mix_backward(
        {create_args(thread_count, has_half_parameters, create_patch_tensor(values, strides),
                     logits, bases, seed),
         create_patch_tensor(grad, grad_strides), create_patch_tensor(dvalues),
         cast_address(dlogits), cast_address(dbases)});
  }

 private:
  PatchTensor create_patch_tensor(Address data, const Strides<3>& strides = {}) const {
    return create_tensor<3>(data, strides, {sizes_.row_count, sizes_.patch_count, sizes_.width});
  }

  MixArgs create_args(int thread_count, bool has_half_parameters, PatchTensor values,
                      Address logits, Address bases, Address seed) const {
    return {sizes_,
            thread_count,
            has_half_parameters,
            values,
            cast_address(logits),
            cast_address(bases),
            attach_dropout_seed(dropout_, seed)};
  }

  const CpuKernels& kernels_;
  const MixSizes sizes_;
  const Dropout dropout_;
};

}  // namespace

void bind_mix(py::module_& module) {
  py::class_<CpuMix>(module, "CpuMix")
      .def(py::init<Index, Index, Index, Index, Dtype, int32_t, double, const std::string&>())
      .def("forward", &CpuMix::forward, ReleaseGil())
      .def("backward", &CpuMix::backward, ReleaseGil());
}

}  // namespace lk
