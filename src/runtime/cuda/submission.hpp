#pragma once

#include "runtime/cuda/recording.hpp"

namespace sluice::cuda {

struct LentMemory;

/// The scope in which work is enqueued, and the one hook that all its memory and code passes
/// through. Call use() for each before the driver call.
class Submission {
 public:
  explicit Submission(StreamState& stream)
      : stream_(stream), current_(stream.state().raw()), recording_(Recording::of(stream)) {}
  ~Submission() {
    if (!held_.empty() || !lenders_.empty()) mark_end();
  }

  [[nodiscard]] StreamState& stream() const { return stream_; }
  /// Null unless the stream is capturing.
  [[nodiscard]] Recording* recording() const { return recording_.get(); }
  void use(const std::shared_ptr<Owner>& owner);
  /// The same for a caller that keeps the owner in the recording itself. Returns whether it must.
  [[nodiscard]] bool use_in_capture(const std::shared_ptr<Owner>& owner);

 private:
  /// Orders the work with the memory's lender. Returns whether that is all that its release needs.
  bool borrow(const LentMemory& memory);
  void mark_end() noexcept;

  StreamState& stream_;
  CurrentContext current_;
  std::shared_ptr<Recording> recording_;
  Owners held_;
  /// Other streams, which this one has waited for, and which wait for it in the end.
  std::vector<std::shared_ptr<StreamState>> lenders_;
};

}  // namespace sluice::cuda
