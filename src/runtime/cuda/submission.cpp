#include "runtime/cuda/submission.hpp"

#include <map>

#include "core/fail.hpp"
#include "runtime/cuda/memory.hpp"

namespace sluice::cuda {
namespace {

struct Attachment {
  ContextState& context;
  std::shared_ptr<CapturedOwners> owners;
};

// Runs on a thread of the driver's, where no CUDA call is allowed.
void release_attachment(void* pointer) {
  const std::unique_ptr<Attachment> attachment(static_cast<Attachment*>(pointer));
  attachment->context.releases().add({.payload = std::move(attachment->owners)});
}

std::shared_ptr<CapturedOwners> attach_owners(ContextState& context, CUgraph graph) {
  auto owners = std::make_shared<CapturedOwners>();
  auto attachment = std::make_unique<Attachment>(Attachment{context, owners});
  CUuserObject object = nullptr;
  SLUICE_CU(cuUserObjectCreate, &object, attachment.get(), release_attachment, 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = attachment.release();
  const CUresult status =
      driver().cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (status != CUDA_SUCCESS) driver().cuUserObjectRelease(object, 1);
  check(status, "cuGraphRetainUserObject");
  return owners;
}

}  // namespace

std::shared_ptr<CapturedOwners> CapturedOwners::of(StreamState& stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  SLUICE_CU(cuStreamGetCaptureInfo, stream.raw(), &status, &id, &graph, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return nullptr;
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    fail(ErrorCode::InvalidCapture, "an earlier call has invalidated this stream's capture");
  }

  static auto* const mutex = new std::mutex;
  static auto* const captures = new std::map<cuuint64_t, std::weak_ptr<CapturedOwners>>;
  const std::lock_guard lock(*mutex);
  if (auto known = (*captures)[id].lock()) return known;
  std::erase_if(*captures, [](const auto& entry) { return entry.second.expired(); });
  auto owners = attach_owners(stream.state(), graph);
  (*captures)[id] = owners;
  return owners;
}

void Submission::use(const std::shared_ptr<Owner>& owner) {
  if (!owner) return;
  const bool orders_itself = owner->orders_release_after(stream_);
  if (captured_) {
    const std::lock_guard lock(captured_->mutex);
    captured_->owners.insert(owner);
  } else if (!orders_itself) {
    held_.push_back(owner);
  }
}

void Submission::hold_until_work_ends() noexcept {
  Release release;
  try {
    const auto end = std::make_shared<EventState>(stream_.state(), stream_.raw());
    for (const auto& owner : held_) {
      if (auto* pinned = dynamic_cast<PinnedAllocation*>(owner.get())) {
        pinned->note_use(stream_.raw(), end);
      }
    }
    release.fences.push_back(end);
  } catch (const Error&) {
    driver().cuStreamSynchronize(stream_.raw());  // With no event, only waiting is safe.
  }
  release.payload = std::make_shared<std::vector<std::shared_ptr<Owner>>>(std::move(held_));
  ReleaseQueue& releases = stream_.state().releases();
  releases.collect(ReleaseQueue::kNeverBlock);
  releases.add(std::move(release));
}

}  // namespace sluice::cuda
