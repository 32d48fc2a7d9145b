#include "sluice/runtime/graph.hpp"

#include "core/fail.hpp"
#include "runtime/backend.hpp"
#include "runtime/operands.hpp"

namespace sluice {

void Graph::launch(const Stream& stream) const {
  require_device("stream", stream.device(), backend().device);
  detail::FaultBoard& faults = stream.backend().context().faults();
  faults.raise_if_rung(stream.native_handle());
  for (const auto& owner : backend().alarms) faults.note_replay(owner->alarm, stream);
  backend().launch(stream.backend());
}

std::vector<KernelNode> Graph::kernel_nodes() const {
  std::vector<KernelNode> nodes;
  for (const auto& [function, config] : backend().kernels()) {
    nodes.push_back({function, config, backend().id, nodes.size()});
  }
  return nodes;
}

KernelNode Graph::find_kernel(std::string_view name, int occurrence) const {
  require(occurrence >= 0, "occurrence: expected 0 or more, got ", occurrence);
  int seen = 0;
  for (const KernelNode& node : kernel_nodes()) {
    if (node.function().name() == name && seen++ == occurrence) return node;
  }
  fail(ErrorCode::MissingKernel, "graph: expected at least ", int64_t{occurrence} + 1,
       " launches of '", name, "', got ", seen);
}

Capture::Capture(std::unique_ptr<detail::CaptureBackend> backend) : backend_(std::move(backend)) {}
Capture::Capture(Capture&&) noexcept = default;
Capture& Capture::operator=(Capture&&) noexcept = default;
Capture::~Capture() = default;

Graph Capture::finish() {
  if (!backend_) fail(ErrorCode::InvalidCapture, "capture: it has already ended");
  if (backend_->thread && backend_->thread != std::this_thread::get_id()) {
    fail(ErrorCode::InvalidCapture,
         "capture: expected the thread that began it, got another; use CaptureMode::Relaxed");
  }
  const auto capture = std::move(backend_);
  auto graph = capture->finish();
  if (!graph) fail(ErrorCode::EmptyGraph, "capture: expected work on the stream, got none");
  return Graph(std::move(graph));
}

}  // namespace sluice
