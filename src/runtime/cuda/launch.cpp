#include "runtime/cuda/launch.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <string_view>

namespace sluice {
namespace {

std::atomic<bool>& dependent_launch_switch() {
  static std::atomic<bool> enabled = [] {
    const char* setting = std::getenv("SLUICE_DEPENDENT_LAUNCH");
    return setting == nullptr || std::string_view(setting) != "0";
  }();
  return enabled;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Dim3 size) {
  return out << Dims{size.x, size.y, size.z};
}

void set_dependent_launch(bool enabled) { dependent_launch_switch() = enabled; }

bool dependent_launch_enabled() { return dependent_launch_switch(); }

void cuda::launch(const Submission& submission, CUfunction function, const LaunchConfig& config,
                  void** arguments) {
  const StreamState& stream = submission.stream();
  std::array<CUlaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (config.cluster != Dim3{}) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {config.cluster.x, config.cluster.y, config.cluster.z};
  }
  if (config.dependent && dependent_launch_enabled() &&
      stream.state().properties().compute_capability >= 90) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig raw{config.grid.x,     config.grid.y,  config.grid.z,       config.block.x,
                           config.block.y,    config.block.z, config.shared_bytes, stream.raw(),
                           attributes.data(), count};
  SLUICE_CU(cuLaunchKernelEx, &raw, function, arguments, nullptr);
}

}  // namespace sluice
