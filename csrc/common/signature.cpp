// The signature of a call's tensors, which is the dispatcher's cache key.
#include "common/bindings.h"
#include "common/dlpack.h"

namespace lk {
namespace {

// See _native.pyi.
py::object build_signature(py::handle, CallArguments tensors) {
  const TorchApi& torch = TorchApi::get_instance();
  int64_t words[128];
  size_t word_count = 0;
  for (Index i = 0; i < tensors.count; i++) {
    const py::handle tensor = tensors[i];
    TensorMetadata metadata{};
    if (tensor.is_none()) {
      metadata.rank = -1;
    } else if (!torch.has_base_type(tensor) || !torch.try_read_metadata(tensor, metadata)) {
      PyErr_Clear();
      return py::none();
    } else {
      const int64_t element_count = metadata.count_elements();
      // Kernels resolve torch's negative bit, which `z.conj().imag` has, in non-contiguous tensors
      // only, and a one-element tensor is contiguous.
      if ((!metadata.data && element_count > 0) || (element_count == 1 && torch.is_negated(tensor)))
        return py::none();
    }
    if (word_count + metadata.rank + 3 > std::size(words)) return py::none();
    words[word_count++] = int64_t(metadata.device_type) << 32 | uint32_t(metadata.device_index);
    words[word_count++] = int64_t(metadata.get_dtype_id()) << 32 | uint32_t(metadata.rank);
    for (int axis = 0; axis < metadata.rank; axis++) words[word_count++] = metadata.shape[axis];
  }
  return py::bytes(reinterpret_cast<const char*>(words), word_count * sizeof(int64_t));
}

}  // namespace

void bind_signature(py::module_& module) {
  module.attr("build_signature") = create_fast_function<build_signature>("build_signature", module);
}

}  // namespace lk
