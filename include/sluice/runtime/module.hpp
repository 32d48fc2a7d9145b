#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "sluice/runtime/function.hpp"

namespace sluice {

class Context;

/// Device code.
struct Binary {
  std::string image{};  ///< A cubin, a fatbin or PTX.
  std::string log{};    ///< The compiler's warnings.
  /// Mangled names, by the spelling under which a module should know them.
  std::map<std::string, std::string> symbols{};

  /// The image in a file.
  static Binary read(const std::filesystem::path& path);
};

/// Code loaded on a device. It is unloaded once no function, graph or enqueued work uses it.
class Module : public detail::Handle<detail::ModuleState> {
 public:
  /// The host context runs no kernels, and throws Unsupported.
  Module(const Context& context, const Binary& binary);

  /// Throws MissingKernel.
  [[nodiscard]] Function function(const std::string& name) const;

  /// The bytes of a __device__ or __constant__ variable.
  [[nodiscard]] TensorView variable(const std::string& name) const;
};

}  // namespace sluice
