#include "plan/launches.hpp"

#include "plan/core.hpp"
#include "runtime/cuda/launch.hpp"

namespace sluice {

bool Launches::has_private_workspace() {
  cuda::Recording* recording = submission_.recording();
  if (recording != nullptr && !captured_workspace_) {
    captured_workspace_ = recording->workspace_of(submission_.stream());
  }
  return captured_workspace_ && captured_workspace_->is_private;
}

void Launches::begin(const detail::CheckedCall& call, const cuda::AreaBytes& bytes) {
  if (!plan_.kernels().is_loaded()) plan_.kernels().load_compiled();
  const bool is_captured = submission_.recording() != nullptr;
  const detail::PlanCore::Lane& lane = plan_.lane(stream_, is_captured);
  if (bytes != cuda::AreaBytes{}) {
    has_private_workspace();
    turn_ = (is_captured ? captured_workspace_ : lane.workspace)->acquire(bytes);
    if (!is_captured) turn_->start(submission_.stream());
    std::array<void*, cuda::kAreas> areas{};
    for (size_t area = 0; area < cuda::kAreas; ++area) {
      if (bytes[area] == 0) continue;
      submission_.use((*turn_)[area].owner);
      areas[area] = (*turn_)[area].data;
    }
    carver_ = Carver(stream_.device(), areas);
  }
  for (size_t i = 0; i < call.region_count; ++i) submission_.use(call.regions[i].view->owner);
  for (size_t i = 0; i < call.weight_count; ++i) submission_.use(*call.weights[i]);
  for (const auto& constant : plan_.constants()) submission_.use(constant);
  if (!lane.status) return;
  submission_.use(lane.status->view().owner);
  faults_ = record_of(*lane.status);
}

int Launches::registers(KernelId kernel) const {
  return plan_.kernels()[static_cast<size_t>(kernel)].registers;
}

void Launches::launch(KernelId kernel, const LaunchConfig& config,
                      std::span<const std::byte> arguments) {
  if (config.grid.x == 0 || config.grid.y == 0) return;
  const auto index = static_cast<size_t>(kernel);
  if (launch_observer != nullptr)
    (*launch_observer)({plan_.kernel_names()[index], config, arguments});
  void* argument = const_cast<std::byte*>(arguments.data());
  cuda::launch(submission_, plan_.kernels()[index].function, config, &argument);
}

}  // namespace sluice
