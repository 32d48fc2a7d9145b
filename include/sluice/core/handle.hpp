#pragma once

#include <memory>

namespace sluice::detail {

// What the public classes hide.
class CaptureBackend;
class CompilerState;
class ContextBackend;
class EventBackend;
class GraphBackend;
class ModuleState;
class PoolBackend;
struct CommunicatorState;
struct FunctionState;

/// The base of public classes that share one hidden object. A move copies, so no handle is ever
/// empty and none needs a check.
template <class Backend>
class Handle {
 public:
  explicit Handle(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}
  Handle(const Handle&) = default;
  Handle& operator=(const Handle&) = default;
  ~Handle() = default;

  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] const std::shared_ptr<Backend>& shared_backend() const { return backend_; }

 private:
  std::shared_ptr<Backend> backend_;
};

}  // namespace sluice::detail
