#pragma once

// What every binding file shares. Casters must be the same in all of them, so they are all here.

#include <nanobind/nanobind.h>
#include <nanobind/operators.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <sstream>

#include "sluice/core/error.hpp"
#include "sluice/core/tensor.hpp"
#include "sluice/runtime/launch.hpp"

namespace sluice::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

// One for each file, in the order in which they run: a type is bound before what mentions it.
void bind_errors(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_contexts(nb::module_& module);
void bind_compiler(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_matrices(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_pack(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_grouped(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_latent(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_lora(nb::module_& module);
void bind_step(nb::module_& module);
void bind_ranks(nb::module_& module);

/// Last of all: has every function answer a wrong keyword with the nearest right one.
void add_keyword_hints(nb::handle scope);

/// Of a DType or a torch.dtype.
std::optional<DType> dtype_of(nb::handle object) noexcept;
nb::handle object_of(DType dtype) noexcept;

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Error(ErrorCode::InvalidArgument, join(parts...));
}

inline std::string type_of(nb::handle object) { return nb::inst_name(object).c_str(); }

/// Binds an enum whose values count up from 0, given their names in that order.
template <class Enum>
void def_enum(nb::module_& module, const char* name, const std::vector<const char*>& values) {
  nb::enum_<Enum> type(module, name);
  for (size_t i = 0; i < values.size(); ++i) type.value(values[i], static_cast<Enum>(i));
}

/// Binds a class whose objects compare by value and never change.
template <class T, class Hash>
void def_equality(nb::class_<T>& type, Hash hash) {
  type.def(
          "__eq__", [](const T& first, const T& second) { return first == second; },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", hash);
}

/// A tensor parameter. It is imported in the call, by view_of, where an error can name it.
struct Tensor {
  nb::object object;
};

/// Dims as a parameter: it throws for too many axes, which a caster may not.
using Shape = std::vector<int64_t>;

}  // namespace sluice::python

namespace nanobind::detail {

template <>
struct type_caster<sluice::python::Tensor> {
  NB_TYPE_CASTER(sluice::python::Tensor, const_name("_Tensor"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    value.object = borrow(source);
    return true;
  }
};

template <>
struct type_caster<sluice::DType> {
  NB_TYPE_CASTER(sluice::DType, io_name("_DType", "sluice.DType"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    const auto dtype = sluice::python::dtype_of(source);
    value = dtype.value_or(sluice::DType{});
    return dtype.has_value();
  }

  static handle from_cpp(sluice::DType dtype, rv_policy, cleanup_list*) noexcept {
    return sluice::python::object_of(dtype).inc_ref();
  }
};

template <>
struct type_caster<sluice::Dims> {
  NB_TYPE_CASTER(sluice::Dims, const_name("tuple[int, ...]"))

  static handle from_cpp(const sluice::Dims& dims, rv_policy policy, cleanup_list* list) noexcept {
    using Shape = sluice::python::Shape;
    const object values =
        steal(make_caster<Shape>::from_cpp(Shape(dims.begin(), dims.end()), policy, list));
    return values.is_valid() ? PyList_AsTuple(values.ptr()) : nullptr;
  }
};

template <>
struct type_caster<sluice::Dim3> {
  NB_TYPE_CASTER(sluice::Dim3,
                 io_name("int | collections.abc.Sequence[int]", "tuple[int, int, int]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (!PySequence_Check(source.ptr())) return try_cast(source, value.x);
    std::vector<uint32_t> sides;
    if (!try_cast(source, sides) || sides.empty() || sides.size() > 3) return false;
    sides.resize(3, 1);
    value = {sides[0], sides[1], sides[2]};
    return true;
  }

  static handle from_cpp(sluice::Dim3 size, rv_policy, cleanup_list*) noexcept {
    return Py_BuildValue("(III)", size.x, size.y, size.z);
  }
};

}  // namespace nanobind::detail
