#pragma once

#include <functional>

#include "plan/carver.hpp"
#include "plan/kernel_list.hpp"
#include "runtime/cuda/submission.hpp"

namespace sluice {

namespace detail {
struct CheckedCall;
class PlanCore;
}  // namespace detail

struct LaunchRecord {
  std::string_view kernel;
  LaunchConfig config;
  std::span<const std::byte> arguments;
};

/// For tests: sees the launches of this thread's plans, while it is set.
inline thread_local const std::function<void(const LaunchRecord&)>* launch_observer = nullptr;

/// One call of a plan on a GPU. The use of its operands and workspace has been noted, so an
/// operation only adds launches.
class Launches {
 public:
  Launches(const detail::PlanCore& plan, const Stream& stream)
      : plan_(plan), stream_(stream), submission_(cuda::StreamState::of(stream)) {}

  /// Whether its workspace is one graph's, which need not serve larger calls.
  bool has_private_workspace();
  /// Takes the workspace, and notes the use of all memory.
  void begin(const detail::CheckedCall& call, const cuda::AreaBytes& bytes);

  /// An empty grid launches nothing.
  template <class Arguments>
  void add(KernelId kernel, const LaunchConfig& config, const Arguments& arguments) {
    launch(kernel, config, std::as_bytes(std::span(&arguments, 1)));
  }

  [[nodiscard]] const DeviceProperties& device() const {
    return stream_.backend().context().properties();
  }
  [[nodiscard]] int registers(KernelId kernel) const;
  [[nodiscard]] device::FaultRecord* faults() const { return faults_; }
  Carver& workspace() { return carver_; }
  /// For cuBLASLt, which launches for itself. The context is current.
  [[nodiscard]] CUstream raw_stream() const { return submission_.stream().raw(); }

 private:
  void launch(KernelId kernel, const LaunchConfig& config, std::span<const std::byte> arguments);

  const detail::PlanCore& plan_;
  const Stream& stream_;
  cuda::Submission submission_;
  std::shared_ptr<cuda::Workspace> captured_workspace_;
  /// It ends before the submission, which may run users' code.
  std::optional<cuda::Workspace::Turn> turn_;
  Carver carver_;
  device::FaultRecord* faults_ = nullptr;
};

}  // namespace sluice
