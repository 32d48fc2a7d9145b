#pragma once

#include <mutex>

#include "runtime/cuda/context.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice::cuda {

class Workspace;

class StreamState final : public detail::StreamBackend {
 public:
  /// `keep_alive` destroys the handle, if it is ours.
  StreamState(ContextState& context, CUstream stream, std::shared_ptr<void> keep_alive)
      : StreamBackend(context, stream), is_ours_(keep_alive), keep_alive_(std::move(keep_alive)) {}

  static std::shared_ptr<StreamState> create(ContextState& context, int priority);
  /// The state of a stream that is known to be on a CUDA device.
  static StreamState& of(const Stream& stream) {
    return static_cast<StreamState&>(stream.backend());
  }

  [[nodiscard]] CUstream raw() const { return static_cast<CUstream>(handle()); }
  [[nodiscard]] ContextState& state() const { return static_cast<ContextState&>(context()); }

  std::shared_ptr<StreamState> shared() {
    return std::static_pointer_cast<StreamState>(shared_from_this());
  }
  /// That of its eager work. It lasts while a plan or a graph holds it.
  std::shared_ptr<Workspace> workspace();

  /// Takes the owner of a foreign handle, unless it has one.
  void adopt(const std::shared_ptr<Owner>& owner);

  /// Whether it is ours, no user can enqueue on it any more, and its work has ended.
  bool is_retired();

  void start_capture(CaptureMode mode);
  CUresult end_capture(CUgraph* graph);

  /// Runs housekeeping that must stay out of graphs. Returns false if the stream is capturing.
  template <class Action>
  bool unless_capturing(Action action) {
    const CurrentContext scope(state().raw());
    const std::lock_guard lock(capture_start_);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    driver().cuStreamIsCapturing(raw(), &status);
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) return false;
    action();
    return true;
  }

  /// Later work waits for that of `other` so far. Does nothing, and is false, if `other` captures.
  bool follow(StreamState& other);

  int priority() override;
  detail::Memory allocate(int64_t bytes, const std::shared_ptr<detail::PoolBackend>& pool,
                          detail::Contents contents) override;
  void copy(const TensorView& destination, detail::Rows to, const TensorView& source,
            detail::Rows from) override;
  void fill(const TensorView& destination, detail::Rows rows, uint64_t pattern) override;
  void submit(std::span<const TensorView> operands, const std::function<void()>& enqueue) override;
  std::shared_ptr<detail::EventBackend> record(const EventOptions& options) override;
  void wait(detail::EventBackend& event) override;
  void wait_for_users(const std::shared_ptr<Owner>& owner) override;
  std::shared_ptr<Owner> lend(std::shared_ptr<Owner> owner, Reuse reuse) override;
  void release_after_work(std::shared_ptr<void> payload) noexcept override;
  void synchronize() override;
  bool is_capturing() override;
  std::unique_ptr<detail::CaptureBackend> begin_capture(CaptureMode mode) override;
  void share_workspace(StreamBackend& owner) override;

 private:
  bool is_ours_;
  std::shared_ptr<void> keep_alive_;
  std::mutex capture_start_;
  std::mutex workspace_mutex_;
  std::weak_ptr<Workspace> workspace_;
};

}  // namespace sluice::cuda
