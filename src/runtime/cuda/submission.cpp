#include "runtime/cuda/submission.hpp"

#include "runtime/cuda/memory.hpp"
#include "sluice/core/error.hpp"

namespace sluice::cuda {

void Submission::use(const std::shared_ptr<Owner>& owner) {
  if (!owner) return;
  if (recording_) {
    if (!use_in_capture(owner)) return;
    const std::lock_guard lock(recording_->mutex);
    recording_->owners.insert(owner);
  } else if (!owner->orders_release_after(stream_)) {
    const auto* lent = dynamic_cast<const LentMemory*>(owner.get());
    if (lent == nullptr || !borrow(*lent)) held_.push_back(owner);
  }
}

bool Submission::use_in_capture(const std::shared_ptr<Owner>& owner) {
  if (owner->orders_release_after(stream_) || !recording_->is_foreign) return true;
  if (dynamic_cast<PinnedAllocation*>(owner.get()) != nullptr) held_.push_back(owner);
  // The graph's own memory must go back to its library, for later work in the graph to reuse.
  const auto* lent = dynamic_cast<const LentMemory*>(owner.get());
  return lent == nullptr || lent->lender.get() != &stream_ || !lent->capture ||
         lent->capture->lock() != recording_;
}

bool Submission::borrow(const LentMemory& memory) {
  if (memory.lender.get() != &stream_ && std::ranges::count(lenders_, memory.lender) == 0) {
    if (!stream_.follow(*memory.lender)) return false;
    lenders_.push_back(memory.lender);
  }
  return memory.reuse == Reuse::InStreamOrder && !memory.capture;
}

void Submission::mark_end() noexcept {
  ContextState& context = stream_.state();
  std::shared_ptr<EventState> end;
  try {
    end = recording_
              ? std::make_shared<EventState>(context, stream_.raw(), EventState::EachReplay{})
              : std::make_shared<EventState>(context, stream_.raw());
    for (const auto& lender : lenders_) lender->unless_capturing([&] { lender->wait(*end); });
  } catch (const Error&) {
    // With no event, only waiting is safe. In a capture this breaks it, which its end reports.
    driver().cuStreamSynchronize(stream_.raw());
    return;
  }
  for (const auto& owner : held_) {
    auto* const pinned = dynamic_cast<PinnedAllocation*>(owner.get());
    if (pinned == nullptr) continue;
    recording_ ? pinned->note_replays(stream_.raw(), end) : pinned->note_use(stream_.raw(), end);
  }
  if (recording_) {
    const std::lock_guard lock(recording_->mutex);
    recording_->owners.insert(make_owner(std::move(end)));
  } else if (!held_.empty()) {
    context.releases().collect(ReleaseQueue::kNeverBlock);
    context.releases().add_after(stream_.raw(), std::move(end),
                                 std::make_shared<Owners>(std::move(held_)));
  }
}

}  // namespace sluice::cuda
