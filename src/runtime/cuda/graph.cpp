#include "runtime/cuda/graph.hpp"

#include "runtime/cuda/memory.hpp"

namespace sluice::cuda {

GraphState::GraphState(StreamState& stream)
    : GraphBackend(stream.state().device()),
      context_(stream.state()),
      start_(context_, stream.raw()) {}

bool GraphState::record(StreamState& stream, const std::function<void()>& body) {
  const auto end_capture = [&] {
    const CUresult status = driver().cuStreamEndCapture(stream.raw(), graph_.out());
    --context_.releases().captures_in_progress;
    return status;
  };
  ++context_.releases().captures_in_progress;
  std::shared_ptr<CapturedOwners> captured;
  try {
    captured = CapturedOwners::of(stream);
    body();
  } catch (...) {
    end_capture();
    throw;
  }
  check(end_capture(), "cuStreamEndCapture");

  const Housekeeping scope(context_.raw());
  size_t nodes = 0;
  SLUICE_CU(cuGraphGetNodes, graph_.get(), nullptr, &nodes);
  if (nodes == 0) return false;
  SLUICE_CU(cuGraphInstantiateWithFlags, instance_.out(), graph_.get(),
            CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  for (const auto& owner : captured->owners) {
    if (dynamic_cast<PinnedAllocation*>(owner.get()) != nullptr) pinned_.push_back(owner);
  }
  return true;
}

void GraphState::launch(detail::StreamBackend& stream) {
  auto& state = static_cast<StreamState&>(stream);
  Submission submission(state);
  for (const auto& owner : pinned_) submission.use(owner);
  const std::lock_guard lock(mutex_);
  // The driver orders each launch after the one before, so only the first needs to wait.
  if (!started_) SLUICE_CU(cuStreamWaitEvent, state.raw(), start_.raw(), CU_EVENT_WAIT_DEFAULT);
  SLUICE_CU(cuGraphLaunch, instance_.get(), state.raw());
  started_ = true;
}

}  // namespace sluice::cuda
