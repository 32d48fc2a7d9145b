#pragma once

#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "runtime/cuda/stream.hpp"

namespace sluice::cuda {

/// What a captured graph uses. The driver holds it for as long as the graph, an instance of it or
/// a launch of one exists, whoever made the capture.
struct CapturedOwners {
  /// Those of the capture that `stream` is in, or null if it is in none.
  static std::shared_ptr<CapturedOwners> of(StreamState& stream);

  std::mutex mutex;
  std::unordered_set<std::shared_ptr<Owner>> owners;
};

/// The scope in which work is enqueued, and the one hook that all its memory and code passes
/// through. Call use() for each before the driver call.
class Submission {
 public:
  explicit Submission(StreamState& stream)
      : stream_(stream), current_(stream.state().raw()), captured_(CapturedOwners::of(stream)) {}
  ~Submission() {
    if (!held_.empty()) hold_until_work_ends();
  }
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;

  [[nodiscard]] StreamState& stream() const { return stream_; }
  void use(const std::shared_ptr<Owner>& owner);

 private:
  void hold_until_work_ends() noexcept;

  StreamState& stream_;
  CurrentContext current_;
  std::shared_ptr<CapturedOwners> captured_;
  std::vector<std::shared_ptr<Owner>> held_;
};

}  // namespace sluice::cuda
