#pragma once

#include "runtime/cuda/recording.hpp"

namespace sluice::cuda {

/// The scope in which work is enqueued, and the one hook that all its memory and code passes
/// through. Call use() for each before the driver call.
class Submission {
 public:
  explicit Submission(StreamState& stream)
      : stream_(stream), current_(stream.state().raw()), recording_(Recording::of(stream)) {}
  ~Submission() {
    if (!held_.empty()) hold_until_work_ends();
  }
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;

  [[nodiscard]] StreamState& stream() const { return stream_; }
  /// Null unless the stream is capturing.
  [[nodiscard]] Recording* recording() const { return recording_.get(); }
  void use(const std::shared_ptr<Owner>& owner);

 private:
  void hold_until_work_ends() noexcept;

  StreamState& stream_;
  CurrentContext current_;
  std::shared_ptr<Recording> recording_;
  Owners held_;
};

}  // namespace sluice::cuda
