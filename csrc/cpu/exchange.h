// Asks torch for a tensor's address, shape and strides through DLPack's C exchange interface.
//
// That is far quicker than asking through Python, and needs no link with libtorch. The structs
// follow the layout of DLPack 1.x (dmlc.github.io/dlpack), which only a new major version may change.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace sparse_attn::exchange {

namespace py = pybind11;

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kInteger = 0, kFloating = 2, kBoolean = 6;

// The shape and strides belong to the tensor, and hold only while no Python code runs.
struct Description {
  char* data;
  std::int32_t device_type, device_index, dimensions;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Interface {
  std::uint32_t major_version, minor_version;
  const void *previous, *allocate, *export_managed, *import_managed;
  int (*describe)(void* tensor, Description*);
};

inline PyTypeObject* tensor_type;
inline const Interface* functions;

// Once, as the module is imported.
inline void connect() {
  py::object type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api"))
    functions = static_cast<const Interface*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!functions || functions->major_version != 1 || !functions->describe)
    throw py::import_error("it needs torch 2.11 or later, with version 1 of DLPack");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

inline Description describe(py::handle tensor) {
  Description description;
  if (functions->describe(tensor.ptr(), &description) != 0) throw py::error_already_set();
  return description;
}

}  // namespace sparse_attn::exchange
