#pragma once

#include <array>
#include <mutex>

#include "runtime/cuda/stream.hpp"

namespace sluice::cuda {

/// The parts of a workspace, by what they hold between calls. Every call must leave it so.
enum class Area : uint8_t {
  Scratch,     ///< Anything.
  Zeros,       ///< Zeros, for counters and for flag-in-data.
  MergeSlots,  ///< Attention's, from the start of the area, whose counters are zero.
  Indices,     ///< Anything. Apart from Scratch, since no spec limits its size.
};
constexpr size_t kAreas = 4;
using AreaBytes = std::array<int64_t, kAreas>;

/// Device memory for all plans whose work runs in turn: that of one stream, or of one branch of one
/// graph. It only grows, and work that used an area before it grew keeps the old one.
class Workspace {
 public:
  /// Sole use of it, so that one call's launches do not interleave with another thread's.
  class Turn {
   public:
    explicit Turn(Workspace& workspace) : workspace_(&workspace), lock_(workspace.mutex_) {}

    const detail::Memory& operator[](size_t area) const { return workspace_->areas_[area]; }
    /// Before eager work or a graph launch: waits for the stream that used it last.
    void start(StreamState& stream);

   private:
    friend Workspace;
    Workspace* workspace_;
    std::shared_ptr<StreamState> previous_user_;  // Dropped after the lock: it may be a user's.
    std::unique_lock<std::mutex> lock_;
  };

  Workspace(std::shared_ptr<StreamState> home, bool is_private)
      : is_private(is_private), home_(std::move(home)) {}

  /// First grows where it is too small.
  Turn acquire(const AreaBytes& bytes = {});

  /// To one graph, whose calls need less than their plans' maxima.
  const bool is_private;

 private:
  const std::shared_ptr<StreamState> home_;
  std::mutex mutex_;
  std::array<detail::Memory, kAreas> areas_;
  AreaBytes sizes_{};
  std::shared_ptr<StreamState> last_user_;
};

}  // namespace sluice::cuda
