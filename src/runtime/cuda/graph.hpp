#pragma once

#include <mutex>
#include <vector>

#include "runtime/cuda/submission.hpp"

namespace sluice::cuda {

class GraphState final : public detail::GraphBackend {
 public:
  /// Call just before the capture begins.
  explicit GraphState(StreamState& stream);

  /// Runs `body` on a stream that has begun capturing, ends the capture whatever happens, and
  /// instantiates it. Returns false if it holds no work.
  bool record(StreamState& stream, const std::function<void()>& body);

  void launch(detail::StreamBackend& stream) override;

 private:
  ContextState& context_;
  /// Allocations made before the capture are usable from here on.
  EventState start_;
  Unique<CUgraph, &Driver::cuGraphDestroy> graph_{context_.raw()};
  Unique<CUgraphExec, &Driver::cuGraphExecDestroy> instance_{context_.raw()};
  /// Their host views must wait for each launch.
  std::vector<std::shared_ptr<Owner>> pinned_;
  std::mutex mutex_;
  bool started_ = false;
};

}  // namespace sluice::cuda
