#pragma once

#include <algorithm>
#include <bit>
#include <functional>

#include "jit/builtin.hpp"
#include "plan/carver.hpp"
#include "runtime/cuda/submission.hpp"
#include "sluice/runtime/launch.hpp"

namespace sluice {

/// A kernel's place in its plan's list.
enum class KernelId : int {};

/// The kernels that an operation chooses for a GPU. List those of a decode step first.
class KernelList {
 public:
  explicit KernelList(const DeviceProperties& device, const Context* context = nullptr)
      : device(device), context(context) {
    require_supported(device);
  }

  KernelId add(BuiltinKernel kernel) {
    const auto index = std::ranges::find(own, kernel.text, &BuiltinKernel::text) - own.begin();
    if (index == std::ssize(own)) own.push_back(std::move(kernel));
    return KernelId(index);
  }

  const DeviceProperties& device;
  const Context* context;  ///< Null while compiling for a GPU that need not be there.
  std::vector<BuiltinKernel> own;
};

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

struct Grid {
  int64_t x;
  int64_t y = 1;
};

/// The shape of a PDL launch. The plan's limits keep every size within 32 bits.
inline LaunchConfig pdl_launch(Grid grid, int64_t threads, int shared_bytes = 0, int cluster = 1) {
  return {.grid = {static_cast<uint32_t>(grid.x), static_cast<uint32_t>(grid.y)},
          .block = {static_cast<uint32_t>(threads)},
          .shared_bytes = static_cast<uint32_t>(shared_bytes),
          .cluster = {static_cast<uint32_t>(cluster)},
          .dependent = true};
}

/// One with a thread for each of `rows` by `across` work items. Blocks are 8 to 64 threads wide.
/// The grid may be too short, so threads must walk on down the rows.
inline LaunchConfig cover_rows(int64_t rows, int64_t across, uint32_t threads) {
  const uint32_t width = std::clamp(std::bit_ceil(static_cast<uint32_t>(across)), 8U, 64U);
  const uint32_t height = threads / width;
  LaunchConfig config = pdl_launch(
      {ceil_div(across, width), std::min<int64_t>(ceil_div(rows, height), 65535)}, width);
  config.block.y = height;
  return config;
}

}  // namespace sluice
