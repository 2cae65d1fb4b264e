// Turns torch tensors into views. Nothing unchecked becomes a pointer.
#pragma once

#include <array>
#include <string>
#include <type_traits>

#include "../arguments.h"
#include "exchange.h"
#include "pages.h"

namespace sparse_attn {

namespace py = pybind11;

// The size that each of a view's four axes must have. The tensor has no dimension for a kAbsent one.
using Sizes = std::array<Index, 4>;
constexpr Index kAbsent = -1;

// The Python string of a literal, made once: Python caches an attribute's lookup only under an interned name.
#define INTERNED(text)                                                   \
  static_cast<py::handle>([] {                                           \
    static const py::handle interned = PyUnicode_InternFromString(text); \
    return interned;                                                     \
  }())

// A tensor, or None, with the name that errors give it.
class Argument {
 public:
  Argument(py::handle object, const char* name) : object_(object), name_(name) {}

  explicit operator bool() const { return object_ && !object_.is_none(); }

  template <class T>
  bool holds() const {
    return *this && has_type<T>(describe());
  }

  Index dimensions() const { return describe().dimensions; }

  Index size(int dimension) const {
    const exchange::Description tensor = describe();
    if (dimension >= tensor.dimensions) refuse("has too few dimensions");
    return tensor.shape[dimension];
  }

  // An input may broadcast from a size of 1. An output's last axis must be contiguous.
  template <class T>
  void read(View<T>& view, Sizes sizes) const {
    const exchange::Description tensor = describe_as<T>();
    int dimension = 0;
    Index last = 0;
    bool empty = false;
    for (std::size_t axis = 0; axis < 4; ++axis) {
      if (sizes[axis] == kAbsent) continue;
      if (dimension == tensor.dimensions) refuse("has too few dimensions");
      const Index size = tensor.shape[dimension], stride = tensor.strides[dimension++];
      if (size != sizes[axis] && !(size == 1 && std::is_const_v<T>)) refuse("has the wrong shape");
      view.stride[axis] = size == 1 ? 0 : stride;
      last += (size - 1) * stride;
      empty |= size == 0;
    }
    if (dimension != tensor.dimensions) refuse("has too many dimensions");
    if (empty) {
      view = {};
      return;
    }
    if (!std::is_const_v<T> && sizes[3] > 1 && view.stride[3] != 1) refuse("must be contiguous");
    view.data = reinterpret_cast<T*>(tensor.data + tensor.byte_offset);
    if constexpr (std::is_const_v<T>) {
      if (!tensor.data || last >= elements_in_storage<T>()) refuse("has had its storage freed");
    } else {  // The caller has just allocated it.
      prefer_huge_pages(view.data, static_cast<std::size_t>(last + 1) * sizeof(T));
    }
  }

  template <class T>
  void read_if_present(View<T>& view, Sizes sizes) const {
    if (*this) read(view, sizes);
  }

  float* contiguous(Index size) const {
    const exchange::Description tensor = describe_as<float>();
    Index count = 1;
    bool dense = true;
    for (int dimension = tensor.dimensions; dimension-- > 0; count *= tensor.shape[dimension])
      dense &= tensor.shape[dimension] == 1 || tensor.strides[dimension] == count;
    if (count != size || (size > 0 && !dense) || elements_in_storage<float>() < size)
      refuse("must be contiguous, and hold " + std::to_string(size) + " numbers");
    return reinterpret_cast<float*>(tensor.data + tensor.byte_offset);
  }

 private:
  exchange::Description describe() const {
    if (!*this || !PyObject_TypeCheck(object_.ptr(), exchange::tensor_type)) refuse("must be a tensor");
    return exchange::describe(object_);
  }

  template <class T>
  exchange::Description describe_as() const {
    const exchange::Description tensor = describe();
    if (tensor.device_type != exchange::kCpu) refuse("must be on the CPU");
    if (!has_type<T>(tensor)) refuse("has the wrong dtype");
    return tensor;
  }

  template <class T>
  static bool has_type(const exchange::Description& tensor) {
    const auto code = std::is_floating_point_v<T> ? exchange::kFloating : sizeof(T) == 1 ? exchange::kBoolean : exchange::kInteger;
    return tensor.type_code == code && tensor.bits == 8 * sizeof(T);
  }

  // From the tensor's first element on.
  template <class T>
  Index elements_in_storage() const {
    const py::object bytes = ask(ask(object_, INTERNED("untyped_storage")), INTERNED("nbytes"));
    return bytes.cast<Index>() / Index{sizeof(T)} - ask(object_, INTERNED("storage_offset")).cast<Index>();
  }

  static py::object ask(py::handle object, py::handle method) {
    PyObject* const answer = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!answer) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer);
  }

  [[noreturn]] void refuse(const std::string& reason) const { throw py::value_error(std::string(name_) + " " + reason); }

  py::handle object_;
  const char* name_;
};

// Arguments by name: the items of a dict, or the fields of a named tuple, which keeps them alive.
class Arguments {
 public:
  Arguments(py::handle source) : source_(source) {}

  py::handle find(py::handle name) const {
    return PyDict_Check(source_.ptr()) ? py::handle(PyDict_GetItem(source_.ptr(), name.ptr())) : source_.attr(name).ptr();
  }

 private:
  py::handle source_;
};

#define ARGUMENT(arguments, name) Argument((arguments).find(INTERNED(#name)), #name)

}  // namespace sparse_attn
