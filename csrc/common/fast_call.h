// Python functions that bypass pybind11's dispatcher, which costs more than a small kernel.
#pragma once

#include <pybind11/pybind11.h>

namespace lk {

struct CallArguments {
  PyObject* const* items;
  Py_ssize_t count;

  pybind11::handle operator[](Py_ssize_t index) const {
    if (index >= count) {
      throw pybind11::type_error("got " + std::to_string(count) + " items; expected at least " +
                                 std::to_string(index + 1));
    }
    return items[index];
  }

  // The items of an argument that is a tuple or a list.
  CallArguments get_items(Py_ssize_t index) const {
    PyObject* sequence = (*this)[index].ptr();
    if (!PyTuple_Check(sequence) && !PyList_Check(sequence))
      throw pybind11::type_error("argument " + std::to_string(index) +
                                 " must be a tuple or a list");
    return {PySequence_Fast_ITEMS(sequence), PySequence_Fast_GET_SIZE(sequence)};
  }
};

// Takes ownership of the result of a C API call, and throws the pending exception if it is null.
inline pybind11::object check_result(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// Returns a Python function that calls Function(self, positional arguments), and that owns `self`.
template <pybind11::object (*Function)(pybind11::handle, CallArguments)>
pybind11::object create_fast_function(const char* name, pybind11::handle self) {
  const auto call = [](PyObject* self, PyObject* const* items, Py_ssize_t count) -> PyObject* {
    try {
      return Function(self, {items, count}).release().ptr();
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const pybind11::builtin_exception& error) {
      error.set_error();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition{name,
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call)),
                                METH_FASTCALL, nullptr};
  return check_result(PyCFunction_New(&definition, self.ptr()));
}

}  // namespace lk
