#pragma once

#include <string_view>
#include <vector>

#include "sluice/core/handle.hpp"
#include "sluice/runtime/function.hpp"

namespace sluice {

/// Which threads may not make CUDA calls that are unsafe in a capture, such as cudaMalloc. Sluice's
/// own allocations and loads are safe in every mode.
enum class CaptureMode : uint8_t {
  ThreadLocal,  ///< The capturing thread.
  Global,       ///< Every thread.
  Relaxed,      ///< None. Another thread may also finish the capture.
};

struct CaptureOptions {
  CaptureMode mode = CaptureMode::ThreadLocal;
};

/// A captured launch of a Function or Kernel, for their `update`. It does not keep its graph alive.
class KernelNode {
 public:
  [[nodiscard]] const Function& function() const { return function_; }
  [[nodiscard]] const LaunchConfig& captured_config() const { return config_; }

 private:
  friend class Function;
  friend class Graph;
  KernelNode(const Function& function, const LaunchConfig& config, uint64_t graph, size_t index)
      : function_(function), config_(config), graph_(graph), index_(index) {}

  Function function_;
  LaunchConfig config_;
  uint64_t graph_;
  size_t index_;
};

/// Recorded work, made by Stream::capture. It keeps alive all that the work uses, and may itself be
/// dropped while it runs.
class Graph : public detail::Handle<detail::GraphBackend> {
 public:
  using Handle::Handle;

  /// Replays the work on any stream of its context.
  void launch(const Stream& stream) const;

  /// In the order of their capture. The kernels of plans and other libraries are not among them.
  [[nodiscard]] std::vector<KernelNode> kernel_nodes() const;

  /// The first launch of the kernel of that name, or a later one. Throws MissingKernel.
  [[nodiscard]] KernelNode find_kernel(std::string_view name, int occurrence = 0) const;
};

/// A capture in progress, made by Stream::begin_capture. Dropping it discards the work and leaves
/// the stream usable. Finish or drop it on the thread that began it, unless it is Relaxed.
class Capture {
 public:
  explicit Capture(std::unique_ptr<detail::CaptureBackend> backend);
  Capture(Capture&&) noexcept;
  Capture& operator=(Capture&&) noexcept;
  ~Capture();

  /// Throws EmptyGraph if no work was recorded.
  [[nodiscard]] Graph finish();

 private:
  std::unique_ptr<detail::CaptureBackend> backend_;
};

}  // namespace sluice
