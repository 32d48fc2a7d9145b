#include "runtime/cuda/workspace.hpp"

#include <utility>

#include "core/fail.hpp"

namespace sluice::cuda {

Workspace::Turn Workspace::acquire(const AreaBytes& bytes) {
  Turn turn(*this);
  std::unique_lock<std::mutex>& lock = turn.lock_;
  for (size_t area = 0; area < kAreas; ++area) {
    if (bytes[area] <= sizes_[area]) continue;
    // Where each call may ask for a little more, growing by half bounds the waste.
    const bool has_headroom = is_private || Area(area) == Area::Indices;
    const int64_t size = std::max(bytes[area], has_headroom ? sizes_[area] * 3 / 2 : 0);
    lock.unlock();  // Allocating carries out delayed releases, which run users' code.
    detail::Contents contents;
    if (Area(area) == Area::Zeros || Area(area) == Area::MergeSlots) contents.emplace();
    detail::Memory memory = home_->allocate(size, home_->state().default_pool(), contents);
    lock.lock();
    if (size > sizes_[area]) {
      sizes_[area] = size;
      std::swap(areas_[area], memory);
    }
    lock.unlock();
    memory = {};
    lock.lock();
  }
  return turn;
}

void Workspace::Turn::start(StreamState& stream) {
  std::shared_ptr<StreamState>& last = workspace_->last_user_;
  if (last.get() == &stream) return;
  if (last && !stream.follow(*last)) {
    fail(ErrorCode::InvalidCapture,
         "stream: it shares a workspace with one that is capturing, and cannot wait for that one's "
         "earlier work; end the capture first");
  }
  previous_user_ = std::exchange(last, stream.shared());
}

}  // namespace sluice::cuda
