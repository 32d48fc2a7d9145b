#include "runtime/cuda/recording.hpp"

#include "core/fail.hpp"

namespace sluice::cuda {
namespace {

struct Attachment {
  ContextState& context;
  std::shared_ptr<Recording> recording;
};

// Runs on a thread of the driver's, where no CUDA call is allowed.
void release_attachment(void* pointer) {
  const std::unique_ptr<Attachment> attachment(static_cast<Attachment*>(pointer));
  attachment->context.releases().add(std::move(attachment->recording));
}

void attach(ContextState& context, const std::shared_ptr<Recording>& recording, CUgraph graph) {
  auto attachment = std::make_unique<Attachment>(Attachment{context, recording});
  CUuserObject object = nullptr;
  SLUICE_CU(cuUserObjectCreate, &object, attachment.get(), release_attachment, 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = attachment.release();
  const CUresult status =
      driver().cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (status != CUDA_SUCCESS) driver().cuUserObjectRelease(object, 1);
  check(status, "cuGraphRetainUserObject");
}

}  // namespace

std::shared_ptr<Recording> Recording::of(StreamState& stream, Holder holder) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  SLUICE_CU(cuStreamGetCaptureInfo, stream.raw(), &status, &id, &graph, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return nullptr;
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    fail(ErrorCode::InvalidCapture, "an earlier call has invalidated this stream's capture");
  }

  static auto* const mutex = new std::mutex;
  static auto* const captures = new std::map<cuuint64_t, std::weak_ptr<Recording>>;
  const std::lock_guard lock(*mutex);
  if (auto known = (*captures)[id].lock()) return known;
  std::erase_if(*captures, [](const auto& entry) { return entry.second.expired(); });
  auto recording = std::make_shared<Recording>();
  recording->is_foreign = holder == Holder::kDriver;
  if (recording->is_foreign) attach(stream.state(), recording, graph);
  (*captures)[id] = recording;
  return recording;
}

std::shared_ptr<Workspace> Recording::workspace_of(StreamState& stream) {
  const std::lock_guard lock(mutex);
  auto& workspace = workspaces[stream.raw()];
  if (!workspace) workspace = std::make_shared<Workspace>(stream.shared(), true);
  return workspace;
}

void Recording::share_workspace(StreamState& stream, std::shared_ptr<Workspace> workspace) {
  const std::lock_guard lock(mutex);
  if (shared_workspaces.try_emplace(workspace, stream.raw()).first->second != stream.raw()) {
    fail(ErrorCode::StreamMismatch,
         "owner: expected a stream for this branch alone, got one whose workspace another branch "
         "of the graph shares");
  }
  std::swap(workspaces[stream.raw()], workspace);
}

}  // namespace sluice::cuda
