#pragma once

#include <mutex>
#include <vector>

#include "runtime/cuda/submission.hpp"

namespace sluice::cuda {

class GraphState final : public detail::GraphBackend {
 public:
  /// Call just before the capture begins.
  explicit GraphState(StreamState& stream);
  ~GraphState() override;

  /// Ends the capture, even if it throws. Returns false if the graph holds no work.
  bool end_capture(StreamState& stream, std::shared_ptr<Recording> recording);

  void launch(detail::StreamBackend& stream) override;
  std::vector<detail::CapturedKernel> kernels() override;

  /// Gives one of kernels() new parameters, and the owners of the memory that they point to.
  void update(size_t index, const CUDA_KERNEL_NODE_PARAMS& parameters, Owners owners);

 private:
  void note_pinned(const std::shared_ptr<Owner>& owner);

  ContextState& context_;
  /// Allocations made before the capture are usable from here on.
  EventState start_;
  std::shared_ptr<Recording> recording_;
  Unique<CUgraph, &Driver::cuGraphDestroy> graph_{context_.raw()};
  Unique<CUgraphExec, &Driver::cuGraphExecDestroy> instance_{context_.raw()};

  std::mutex mutex_;
  /// Their host views must wait for each launch.
  Owners pinned_;
  /// Kernels whose memory has changed since the last launch.
  std::vector<size_t> updated_;
  StreamSet streams_;  ///< That it has been launched on.
  /// The driver orders each launch after the one before, so only the last one's stream matters.
  std::shared_ptr<StreamState> last_stream_;
};

class CaptureState final : public detail::CaptureBackend {
 public:
  CaptureState(StreamState& stream, CaptureMode mode);
  ~CaptureState() override;

  std::shared_ptr<detail::GraphBackend> finish() override;

 private:
  void discard() noexcept;

  std::shared_ptr<StreamState> stream_;
  std::shared_ptr<GraphState> graph_;  // Null once the capture has ended.
  std::shared_ptr<Recording> recording_;
};

}  // namespace sluice::cuda
