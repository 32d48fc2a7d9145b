// nanobind answers a wrong keyword with every signature in full, and has no hook for that error. So
// each function's vectorcall is wrapped, which costs a call that succeeds one indirect jump.

#include <utility>

#include "bindings.hpp"

// It needs Python.h first.
#include <structmember.h>

namespace sluice::python {
namespace {

/// Empty if all of them are the function's.
std::string hint_for(nb::handle function, nb::handle keywords) {
  const nb::object find_all = nb::module_::import_("re").attr("findall");
  nb::list known;
  for (const nb::handle overload : function.attr("__nb_signature__")) {
    known.extend(find_all(R"([(,] ?(\w+):)", overload[0]));
  }
  for (const nb::handle keyword : keywords) {
    if (PySequence_Contains(known.ptr(), keyword.ptr()) == 1) continue;
    const nb::object nearest =
        nb::module_::import_("difflib").attr("get_close_matches")(keyword, known, 1, 0);
    return join(
        nb::str(function.attr("__qualname__")).c_str(), "() got an unexpected keyword argument ",
        nb::repr(keyword).c_str(),
        nb::len(nearest) > 0 ? join(". Did you mean ", nb::repr(nearest[0]).c_str(), "?") : "");
  }
  return "";
}

using Vectorcall = PyObject* (*)(PyObject*, PyObject* const*, size_t, PyObject*);

/// nanobind has a few dispatchers, each shared by many functions.
std::array<Vectorcall, 8> dispatchers;

template <size_t kIndex>
PyObject* call_with_hint(PyObject* self, PyObject* const* arguments, size_t count,
                         PyObject* keywords) {
  PyObject* result = dispatchers[kIndex](self, arguments, count, keywords);
  if (result != nullptr || keywords == nullptr || PyErr_ExceptionMatches(PyExc_TypeError) == 0)
    return result;
  nb::python_error error;
  try {
    const std::string hint = hint_for(self, keywords);
    hint.empty() ? error.restore() : PyErr_SetString(PyExc_TypeError, hint.c_str());
  } catch (const std::exception&) {
    error.restore();
  }
  return nullptr;
}

constexpr auto kWrappers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<Vectorcall, sizeof...(kIndex)>{call_with_hint<kIndex>...};
}
(std::make_index_sequence<dispatchers.size()>());

void wrap_vectorcall(nb::handle function) {
  const auto* member =
      static_cast<const PyMemberDef*>(PyType_GetSlot(Py_TYPE(function.ptr()), Py_tp_members));
  while (member->name != nullptr && std::string_view(member->name) != "__vectorcalloffset__")
    ++member;
  if (member->name == nullptr) return;
  auto& slot =
      *reinterpret_cast<Vectorcall*>(reinterpret_cast<char*>(function.ptr()) + member->offset);
  for (size_t index = 0; index < dispatchers.size() && slot != kWrappers[index]; ++index) {
    if (dispatchers[index] != nullptr && dispatchers[index] != slot) continue;
    dispatchers[index] = std::exchange(slot, kWrappers[index]);
    return;
  }
}

}  // namespace

void add_keyword_hints(nb::handle scope) {
  for (const nb::handle member : scope.attr("__dict__").attr("values")()) {
    const std::string type = type_of(member);
    if (type.ends_with("nb_func") || type.ends_with("nb_method")) wrap_vectorcall(member);
    if (member.is_type() && nb::type_check(member)) add_keyword_hints(member);
  }
}

}  // namespace sluice::python
