#pragma once

#include <map>
#include <string>

#include "runtime/cuda/context.hpp"
#include "sluice/runtime/module.hpp"

namespace sluice::cuda {

std::vector<size_t> parameter_sizes(CUfunction function);

/// Throws InvalidFile for a cubin or fatbin that is cut short, or for what is neither those nor
/// PTX. The driver is given no size, and would read past the end.
void require_whole_image(std::string_view image);

}  // namespace sluice::cuda

namespace sluice::detail {

class ModuleState final : public Owner {
 public:
  ModuleState(cuda::ContextState& context, const Binary& binary);
  ~ModuleState() override;

  [[nodiscard]] cuda::ContextState& context() const { return context_; }
  [[nodiscard]] CUmodule raw() const { return code_->get(); }
  /// The name that the binary has for it.
  [[nodiscard]] const char* symbol(const std::string& name) const;

  bool orders_release_after(StreamBackend& stream) override;

 private:
  using Code = cuda::Unique<CUmodule, &cuda::Driver::cuModuleUnload>;

  cuda::ContextState& context_;
  std::map<std::string, std::string> symbols_;
  std::shared_ptr<Code> code_;
  cuda::StreamSet users_;
};

struct FunctionState {
  cuda::ContextState& context;
  std::shared_ptr<Owner> module;
  CUfunction raw;
  std::string name;
  FunctionProperties properties;
};

}  // namespace sluice::detail
