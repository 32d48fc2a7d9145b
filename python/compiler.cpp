#include "sluice/jit/compiler.hpp"

#include "fields.hpp"
#include "gil.hpp"
#include "sluice/runtime/context.hpp"
#include "sluice/runtime/search_paths.hpp"

namespace sluice::python {
namespace {

void bind_code(nb::module_& module) {
  using Symbols = decltype(Binary::symbols);
  nb::class_<Binary> binary(module, "Binary", "Device code: a cubin, a fatbin or PTX.");
  binary
      .def(
          "__init__",
          [](Binary* self, const nb::bytes& image, const std::string& log, const Symbols& symbols) {
            new (self) Binary{{image.c_str(), image.size()}, log, symbols};
          },
          nb::kw_only(), "image"_a, "log"_a = "", "symbols"_a = Symbols{})
      .def_static("read", Binary::read, "path"_a, Blocking())
      .def_prop_ro(
          "image",
          [](const Binary& self) { return nb::bytes(self.image.data(), self.image.size()); })
      .def_ro("log", &Binary::log)
      .def_ro("symbols", &Binary::symbols);

  nb::class_<Module>(module, "Module", "Code loaded on a device.")
      .def(nb::init<const Context&, const Binary&>(), "context"_a, "binary"_a, Blocking())
      .def("function", &Module::function, "name"_a, Blocking())
      .def("variable", &Module::variable, "name"_a, Blocking(),
           "The bytes of a __device__ or __constant__ variable.");
}

}  // namespace

void bind_compiler(nb::module_& module) {
  bind_code(module);
  module.def("add_library_directory", add_library_directory, "directory"_a,
             "A further folder with NVIDIA's libraries. Those of its wheels are known already.");
  module.def("add_include_directory", add_include_directory, "directory"_a,
             "A further folder with CUDA's headers. Those of NVIDIA's wheels are known already.");

  module.def("wait_for_kernels", wait_for_kernels, Blocking(),
             "Waits for the kernels that plans are still compiling, and loads them.");

  Fields(required("hits", &CacheStatistics::hits), required("misses", &CacheStatistics::misses),
         required("size_bytes", &CacheStatistics::size_bytes))
      .def_class(module, "CacheStatistics", "How a compiler's cache has served it.");

  nb::class_<Compiler> type(module, "Compiler", "NVRTC behind a disk cache. It needs no GPU.");
  using Path = std::optional<std::filesystem::path>;
  type.def(
          "__init__",
          [](Compiler* self, const Path& directory, std::optional<int64_t> max_bytes,
             std::optional<bool> background, std::optional<bool> line_info, const Path& dump,
             const Path& nvdisasm) {
            new (self) Compiler({directory.value_or(""), max_bytes, background, line_info,
                                 dump.value_or(""), nvdisasm.value_or("")});
          },
          nb::kw_only(), "cache_directory"_a = nb::none(), "max_cache_bytes"_a = nb::none(),
          "background"_a = nb::none(), "line_info"_a = nb::none(), "dump_directory"_a = nb::none(),
          "nvdisasm"_a = nb::none())
      .def_static("shared", Compiler::shared, "The compiler that plans use.")
      .def_static("set_shared", Compiler::set_shared, "compiler"_a)
      .def_static("version", Compiler::version, Blocking(), "NVRTC's version.")
      .def("cache_directory", &Compiler::cache_directory)
      .def("statistics", &Compiler::statistics, Blocking());

  const Fields source(required("text", &Source::text), defaulted("name", &Source::name),
                      defaulted("headers", &Source::headers),
                      defaulted("options", &Source::options),
                      defaulted("instantiations", &Source::instantiations));
  source.def(
      type, "compile",
      +[](const Source& source, const Compiler& self, const std::string& architecture) {
        const WithoutGil unlocked;
        return self.compile(source, architecture);
      },
      "A cubin for an architecture like 'sm_90a', or PTX for one like 'compute_90'.",
      "architecture"_a);
  source.def(
      type, "load",
      +[](const Source& source, const Compiler& self, const Context& context) {
        const WithoutGil unlocked;
        return self.load(context, source);
      },
      "Compiles for the context's device, and loads the result.", "context"_a);
}

}  // namespace sluice::python
