// Turns torch tensors into views, through their Python interface. Nothing unchecked becomes a pointer.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <string>
#include <type_traits>

#include "../arguments.h"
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

class TensorReader {
 public:
  explicit TensorReader(py::dict tensors) : tensors_(std::move(tensors)), torch_(py::module_::import("torch")) {}

  bool has(const char* name) const { return static_cast<bool>(find(name)); }

  template <class T>
  bool holds(const char* name) const {
    const py::handle tensor = find(name);
    return tensor && has_dtype<T>(tensor);
  }

  Index size(const char* name, int dimension) const {
    return require(name).attr(INTERNED("size"))(dimension).cast<Index>();
  }

  // An input may broadcast from a size of 1. An output's last axis must be contiguous.
  template <class T>
  void read(View<T>& view, const char* name, Sizes sizes) const {
    const py::handle tensor = require(name);
    if (!tensor.attr(INTERNED("is_cpu")).cast<bool>()) refuse(name, "must be on the CPU");
    if (!has_dtype<T>(tensor)) refuse(name, std::string("must have dtype ") + dtype_name<std::remove_const_t<T>>());
    const py::tuple shape = tensor.attr(INTERNED("shape")), strides = tensor.attr(INTERNED("stride"))();
    std::size_t dimension = 0;
    Index last = 0;
    bool empty = false;
    for (std::size_t axis = 0; axis < 4; ++axis) {
      if (sizes[axis] == kAbsent) continue;
      if (dimension == shape.size()) refuse(name, "has too few dimensions");
      const Index size = shape[dimension].cast<Index>(), stride = strides[dimension++].cast<Index>();
      if (size != sizes[axis] && !(size == 1 && std::is_const_v<T>)) refuse(name, "has the wrong shape");
      view.stride[axis] = size == 1 ? 0 : stride;
      last += (size - 1) * stride;
      empty |= size == 0;
    }
    if (dimension != shape.size()) refuse(name, "has too many dimensions");
    if (empty) {
      view = {};
      return;
    }
    if (!std::is_const_v<T> && sizes[3] > 1 && view.stride[3] != 1) refuse(name, "must be contiguous");
    view.data = reinterpret_cast<T*>(tensor.attr(INTERNED("data_ptr"))().cast<std::uintptr_t>());
    if constexpr (std::is_const_v<T>) {
      if (!view.data || last >= elements_in_storage<T>(tensor)) refuse(name, "has had its storage freed");
    } else {  // The caller has just allocated it.
      prefer_huge_pages(view.data, static_cast<std::size_t>(last + 1) * sizeof(T));
    }
  }

  template <class T>
  void read_if_present(View<T>& view, const char* name, Sizes sizes) const {
    if (has(name)) read(view, name, sizes);
  }

  float* contiguous(py::handle tensor, Index size) const {
    const auto ask = [&](py::handle method) { return tensor.attr(method)(); };
    if (!tensor.attr(INTERNED("is_cpu")).cast<bool>() || !has_dtype<float>(tensor) ||
        !ask(INTERNED("is_contiguous")).cast<bool>() || ask(INTERNED("numel")).cast<Index>() != size ||
        elements_in_storage<float>(tensor) < size)
      refuse("a parameter", "must be a contiguous float32 CPU tensor of " + std::to_string(size) + " numbers");
    return reinterpret_cast<float*>(ask(INTERNED("data_ptr")).cast<std::uintptr_t>());
  }

  py::handle require(const char* name) const {
    const py::handle tensor = find(name);
    if (!tensor) refuse(name, "is missing");
    return tensor;
  }

 private:
  py::handle find(const char* name) const {
    const py::handle tensor = PyDict_GetItemString(tensors_.ptr(), name);
    return tensor.is_none() ? py::handle() : tensor;
  }

  // From the tensor's first element on.
  template <class T>
  static Index elements_in_storage(py::handle tensor) {
    const py::object bytes = tensor.attr(INTERNED("untyped_storage"))().attr(INTERNED("nbytes"))();
    return bytes.cast<Index>() / Index{sizeof(T)} - tensor.attr(INTERNED("storage_offset"))().cast<Index>();
  }

  template <class T>
  bool has_dtype(py::handle tensor) const {
    return tensor.attr(INTERNED("dtype")).is(torch_.attr(INTERNED(dtype_name<std::remove_const_t<T>>())));
  }

  template <class T>
  static const char* dtype_name() {
    if (std::is_same_v<T, float>) return "float32";
    if (std::is_same_v<T, double>) return "float64";
    return std::is_same_v<T, std::uint32_t> ? "int32" : "bool";
  }

  [[noreturn]] static void refuse(const char* name, const std::string& reason) {
    throw py::value_error(std::string(name) + " " + reason);
  }

  py::dict tensors_;
  py::module_ torch_;
};

}  // namespace sparse_attn
