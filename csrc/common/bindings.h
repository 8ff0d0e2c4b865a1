// Helpers for the Python bindings. Tensors are passed as raw addresses. The Python caller validates
// shape, dtype and strides.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/instruction_sets.h"

namespace lk {

namespace py = pybind11;

using Address = uintptr_t;  // 0 for an absent tensor
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// In elements, or None for a contiguous tensor.
template <int Rank>
using Strides = std::optional<std::array<Index, Rank>>;

inline void* cast_address(Address address) { return reinterpret_cast<void*>(address); }

// `sizes` give the strides of a contiguous tensor, so sizes[0] is unused.
template <int Rank>
StridedTensor<Rank> create_tensor(Address address, const Strides<Rank>& strides,
                                  const std::array<Index, Rank>& sizes) {
  if (strides) return {cast_address(address), *strides};
  StridedTensor<Rank> tensor{cast_address(address), {}};
  tensor.strides[Rank - 1] = 1;
  for (int i = Rank - 1; i > 0; i--) tensor.strides[i - 1] = tensor.strides[i] * sizes[i];
  return tensor;
}

inline Dropout attach_dropout_seed(Dropout dropout, Address seed) {
  dropout.seed = static_cast<const int64_t*>(cast_address(seed));
  return dropout;
}

void bind_adaptation(py::module_& module);
void bind_conv(py::module_& module);
void bind_cuda_launch(py::module_& module);
void bind_encoder(py::module_& module);
void bind_lag(py::module_& module);
void bind_linear(py::module_& module);
void bind_mix(py::module_& module);
void bind_revin(py::module_& module);
void bind_ridge(py::module_& module);
void bind_signature(py::module_& module);

}  // namespace lk
