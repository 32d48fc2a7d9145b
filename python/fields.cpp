#include "fields.hpp"

namespace sluice::python {

void def_record_methods(nb::handle type, const std::vector<std::string>& names) {
  const auto attributes = [names](nb::handle self) {
    nb::dict values;
    for (const std::string& name : names) values[name.c_str()] = self.attr(name.c_str());
    return values;
  };
  const auto repr = [attributes](nb::handle self) {
    nb::list parts;
    for (const auto [name, value] : attributes(self)) {
      const bool is_enum = nb::hasattr(value, "_value_");
      parts.append(nb::str(is_enum ? "{}={}" : "{}={!r}").format(name, value));
    }
    return nb::str("{}({})").format(self.type().attr("__name__"),
                                    nb::str(", ").attr("join")(parts));
  };
  const auto reduce = [attributes](nb::handle self) {
    const nb::object partial = nb::module_::import_("functools").attr("partial");
    return nb::make_tuple(partial(self.type(), **attributes(self)), nb::tuple());
  };
  nb::cpp_function_def(repr, nb::scope(type), nb::name("__repr__"), nb::is_method());
  nb::cpp_function_def(reduce, nb::scope(type), nb::name("__reduce__"), nb::is_method());
}

}  // namespace sluice::python
