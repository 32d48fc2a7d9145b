#include "bindings.hpp"
#include "sluice/runtime/search_paths.hpp"

namespace sluice::python {
namespace {

/// NVIDIA's wheels share the namespace package `nvidia`, which may span several folders.
void add_wheel_directories() {
  const nb::object spec = nb::module_::import_("importlib.util").attr("find_spec")("nvidia");
  const nb::object folders = nb::getattr(spec, "submodule_search_locations", nb::none());
  if (folders.is_none()) return;
  for (const nb::handle folder : folders) {
    const auto root = nb::cast<std::filesystem::path>(folder);
    std::error_code ignored;
    for (const auto& libraries : {root / "cu13" / "lib", root / "nccl" / "lib"}) {
      if (is_directory(libraries, ignored)) add_library_directory(libraries);
    }
    const auto headers = root / "cu13" / "include";
    if (is_directory(headers, ignored)) add_include_directory(headers);
  }
}

void bind(nb::module_& module) {
  module.doc() = "An explicit-stream gateway to CUDA, with fast plans for LLM inference.";
  module.attr("__version__") = SLUICE_VERSION;
  // Work that is still enqueued at exit keeps its operands, by design.
  nb::set_leak_warnings(false);
  add_wheel_directories();

  bind_errors(module);
  bind_tensors(module);
  bind_streams(module);
  bind_contexts(module);
  bind_compiler(module);
  bind_kernels(module);
  bind_matrices(module);
  bind_checkpoints(module);
  bind_quantize(module);
  bind_pack(module);
  bind_linear(module);
  bind_grouped(module);
  bind_moe(module);
  bind_attention(module);
  bind_latent(module);
  bind_sparse(module);
  bind_recurrent(module);
  bind_lora(module);
  bind_step(module);
  bind_ranks(module);
  add_keyword_hints(module);
  module.def("__getattr__", [](const std::string& name) -> nb::object {
    if (name == "torch") return nb::module_::import_("sluice.torch");
    throw nb::attribute_error(join("module 'sluice' has no attribute '", name, "'").c_str());
  });
}

}  // namespace
}  // namespace sluice::python

NB_MODULE(sluice, module) { sluice::python::bind(module); }
