// Reads the metadata of a torch tensor through DLPack's C exchange API, a stable ABI that needs no
// link to torch. One read costs less than one Python attribute access. All of it requires the GIL.
#pragma once

#include <array>
#include <optional>

#include "common/fast_call.h"
#include "common/types.h"

namespace lk {

// The layout of DLPack's DLTensor. It borrows `shape` and `strides` from the tensor.
struct TensorMetadata {
  void* data;
  int32_t device_type, device_index, rank;
  uint8_t type_code, bit_count;
  uint16_t lane_count;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  void* get_address() const { return data ? static_cast<char*>(data) + byte_offset : nullptr; }

  int get_dtype_id() const { return type_code << 8 | bit_count; }

  int64_t count_elements() const {
    int64_t element_count = 1;
    for (int axis = 0; axis < rank; axis++) element_count *= shape[axis];
    return element_count;
  }

  bool is_contiguous() const {
    int64_t expected_stride = 1;
    for (int axis = rank - 1; axis >= 0; expected_stride *= shape[axis--]) {
      if (shape[axis] != 1 && strides[axis] != expected_stride) return false;
    }
    return true;
  }

  // Returns the strides of a view with `sizes`, each of which is a product of consecutive sizes of
  // the tensor, or nothing if there is no such view.
  template <size_t Rank>
  std::optional<std::array<Index, Rank>> find_view_strides(
      const std::array<Index, Rank>& sizes) const {
    if (count_elements() == 0) return {};
    std::array<Index, Rank> view_strides;
    int axis = rank - 1;
    for (int view_axis = Rank - 1; view_axis >= 0; view_axis--) {
      Index& stride = view_strides[view_axis];
      // As in torch, an axis of size 1 gets the stride of a contiguous view.
      stride = view_axis + 1 < int(Rank) ? view_strides[view_axis + 1] * sizes[view_axis + 1] : 1;
      for (Index size = 1; size < sizes[view_axis] && axis >= 0; size *= shape[axis--]) {
        if (shape[axis] == 1) continue;
        if (size == 1) stride = strides[axis];
        if (strides[axis] != stride * size) return {};
      }
    }
    return view_strides;
  }
};

class TorchApi {
 public:
  // Imports torch on the first call. The references are never released, since static destructors
  // run after the interpreter's finalization.
  static const TorchApi& get_instance() {
    static const TorchApi* instance = nullptr;  // a guarded initializer could deadlock with the GIL
    if (!instance) instance = new TorchApi(pybind11::module_::import("torch"));
    return *instance;
  }

  // Whether `object` is a Tensor or a Parameter, and not of another subclass.
  bool has_base_type(pybind11::handle object) const {
    const pybind11::handle type = pybind11::type::handle_of(object);
    return type.is(tensor_type_) || type.is(parameter_type_);
  }

  // Returns false, with a Python exception set, if DLPack cannot describe `tensor`: for example, if
  // it is sparse or has no storage.
  bool try_read_metadata(pybind11::handle tensor, TensorMetadata& metadata) const {
    return exchange_api_->read_metadata(tensor.ptr(), &metadata) == 0;
  }

  TensorMetadata read_metadata(pybind11::handle tensor) const {
    TensorMetadata metadata;
    if (!try_read_metadata(tensor, metadata)) throw pybind11::error_already_set();
    return metadata;
  }

  // Returns an uninitialized, contiguous tensor with the shape, dtype and device of `tensor`.
  pybind11::object allocate_like(pybind11::handle tensor) const {
    PyObject* arguments[] = {tensor.ptr(), contiguous_format_.ptr()};
    PyObject* keywords = read_metadata(tensor).is_contiguous() ? nullptr : format_keyword_.ptr();
    return check_result(PyObject_Vectorcall(empty_like_.ptr(), arguments, 1, keywords));
  }

  // Whether `tensor` has the negative bit, as `z.conj().imag` does. DLPack does not show it.
  bool is_negated(pybind11::handle tensor) const {
    return check_result(PyObject_CallOneArg(is_neg_.ptr(), tensor.ptr())).ptr() == Py_True;
  }

  int get_thread_count() const {
    return int(PyLong_AsLong(check_result(PyObject_CallNoArgs(get_num_threads_.ptr())).ptr()));
  }

 private:
  // The start of DLPackExchangeAPI in major version 1.
  struct ExchangeApi {
    uint32_t major_version, minor_version;
    const ExchangeApi* previous_api;
    void (*unused_functions[3])();
    int (*read_metadata)(void* tensor, TensorMetadata* metadata);
  };

  explicit TorchApi(const pybind11::module_& torch)
      : tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        empty_like_(torch.attr("empty_like")),
        is_neg_(tensor_type_.attr("is_neg")),
        get_num_threads_(torch.attr("get_num_threads")),
        contiguous_format_(torch.attr("contiguous_format")),
        format_keyword_(pybind11::make_tuple("memory_format")),
        exchange_api_(tensor_type_.attr("__dlpack_c_exchange_api__")
                          .cast<pybind11::capsule>()
                          .get_pointer<ExchangeApi>()) {
    while (exchange_api_ && exchange_api_->major_version != 1)
      exchange_api_ = exchange_api_->previous_api;
    if (!exchange_api_ || !exchange_api_->read_metadata)
      throw pybind11::import_error("torch has no DLPack C exchange API of major version 1");
  }

  const pybind11::object tensor_type_, parameter_type_, empty_like_, is_neg_, get_num_threads_;
  const pybind11::object contiguous_format_, format_keyword_;
  const ExchangeApi* exchange_api_;
};

}  // namespace lk
