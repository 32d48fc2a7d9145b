#pragma once

// What a kind of device provides. The public classes check arguments, so backends need not.

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/fault_board.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice::detail {

struct Memory {
  void* data = nullptr;
  std::shared_ptr<Owner> owner;
};

/// If given, new memory starts with these words and is zero after them, whichever stream or graph
/// first uses it.
using Contents = std::optional<std::span<const uint32_t>>;

/// A view as equally spaced runs of bytes.
struct Rows {
  std::byte* data;
  int64_t count;
  int64_t bytes;
  int64_t pitch;
};

class PinnedOwner : public Owner {
 public:
  /// Waits for the enqueued work that uses this memory, and gives the handles of its streams.
  virtual std::vector<void*> wait_until_idle() = 0;
  virtual FaultBoard& faults() = 0;

  /// The same, and then raises those streams' faults.
  void wait_and_raise() {
    for (void* stream : wait_until_idle()) faults().raise(stream);
  }
};

[[noreturn]] void fail_captured(const char* call);

class PoolBackend {
 public:
  explicit PoolBackend(Device device) : device(device) {}
  virtual ~PoolBackend() = default;

  virtual void set_release_threshold(int64_t bytes) = 0;
  virtual void trim(int64_t keep_bytes) = 0;
  virtual PoolStatistics statistics() = 0;

  const Device device;
};

class ContextBackend {
 public:
  ContextBackend(Device device, DeviceProperties properties)
      : device_(device), properties_(std::move(properties)) {}
  virtual ~ContextBackend() = default;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const DeviceProperties& properties() const { return properties_; }
  FaultBoard& faults() { return faults_; }

  virtual std::shared_ptr<StreamBackend> create_stream(const StreamOptions& options) = 0;
  virtual std::shared_ptr<StreamBackend> wrap_stream(void* handle,
                                                     std::shared_ptr<Owner> owner) = 0;
  /// Throws unless the bytes lie within one allocation on this device.
  virtual void require_resident(const void* data, int64_t bytes) = 0;
  virtual const std::shared_ptr<PoolBackend>& default_pool() = 0;
  virtual std::shared_ptr<PoolBackend> create_pool() = 0;
  virtual int64_t free_memory_bytes() = 0;
  virtual void start_profiler() {}
  virtual void stop_profiler() {}
  /// The owner is a PinnedOwner.
  virtual Memory allocate_pinned(int64_t bytes) = 0;
  /// Whether a stream can copy this host memory without blocking.
  virtual bool is_pinned(const TensorView& view) = 0;
  virtual void synchronize() = 0;

 private:
  Device device_;
  DeviceProperties properties_;
  FaultBoard faults_;
};

class EventBackend {
 public:
  EventBackend(Device device, bool timing) : device(device), timing(timing) {}
  virtual ~EventBackend() = default;

  virtual bool is_done() = 0;
  virtual void synchronize() = 0;
  virtual double seconds_since(EventBackend& start) = 0;

  const Device device;
  const bool timing;
  /// Recorded in a capture: it orders captured streams, and the host cannot observe it.
  bool captured = false;
  /// For the faults of the stream that a user recorded it on.
  FaultBoard* faults = nullptr;
  void* stream = nullptr;
};

struct CapturedKernel {
  Function function;
  LaunchConfig config;
};

class GraphBackend {
 public:
  explicit GraphBackend(Device device) : device(device), id(next_id_++) {}
  virtual ~GraphBackend() = default;

  /// Refuses a capturing stream.
  virtual void launch(StreamBackend& stream) = 0;
  virtual std::vector<CapturedKernel> kernels() { return {}; }

  const Device device;
  /// Unlike an address, never used again.
  const uint64_t id;
  /// Of its plans. Set when the capture ends.
  std::vector<std::shared_ptr<AlarmOwner>> alarms;

 private:
  static inline std::atomic<uint64_t> next_id_ = 0;
};

/// Its destructor discards a capture that was not finished.
class CaptureBackend {
 public:
  virtual ~CaptureBackend() = default;

  /// Called at most once. Null if no work was recorded.
  virtual std::shared_ptr<GraphBackend> finish() = 0;

  /// The only one that may finish it, if there is such a rule.
  std::optional<std::thread::id> thread;
};

class StreamBackend : public std::enable_shared_from_this<StreamBackend> {
 public:
  StreamBackend(ContextBackend& context, void* handle) : context_(context), handle_(handle) {}
  virtual ~StreamBackend() = default;

  [[nodiscard]] ContextBackend& context() const { return context_; }
  [[nodiscard]] void* handle() const { return handle_; }

  /// A handle for a user. Resources that only remember the stream do not count as users.
  Stream for_user() {
    ++users_;
    return Stream({this, [held = shared_from_this()](StreamBackend* self) mutable {
                     --self->users_;
                     held.reset();
                   }});
  }
  [[nodiscard]] bool has_users() const { return users_ > 0; }

  virtual int priority() = 0;
  virtual Memory allocate(int64_t bytes, const std::shared_ptr<PoolBackend>& pool,
                          Contents contents = {}) = 0;
  virtual void copy(const TensorView& destination, Rows to, const TensorView& source,
                    Rows from) = 0;
  /// Each row is aligned to, and a multiple of, the shortest period of `pattern`.
  virtual void fill(const TensorView& destination, Rows rows, uint64_t pattern) = 0;
  virtual void submit(std::span<const TensorView> operands,
                      const std::function<void()>& enqueue) = 0;
  virtual std::shared_ptr<EventBackend> record(const EventOptions& options) = 0;
  virtual void wait(EventBackend& event) = 0;
  virtual void wait_for_users(const std::shared_ptr<Owner>& owner) = 0;
  virtual std::shared_ptr<Owner> lend(std::shared_ptr<Owner> owner, Reuse reuse) = 0;
  /// Drops the payload once the work so far has ended.
  virtual void release_after_work(std::shared_ptr<void> payload) noexcept = 0;
  virtual void synchronize() = 0;
  virtual bool is_capturing() = 0;
  virtual std::unique_ptr<CaptureBackend> begin_capture(CaptureMode mode) = 0;
  virtual void share_workspace(StreamBackend& /*owner*/) {}

 private:
  ContextBackend& context_;
  void* handle_;
  std::atomic<int> users_ = 0;
};

}  // namespace sluice::detail
