#include "runtime/host.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/sizes.hpp"

namespace sluice::host {
namespace {

using detail::Rows;

struct Recording {
  std::mutex mutex;
  std::vector<std::function<void()>> steps;
  std::vector<std::shared_ptr<detail::AlarmOwner>> alarms;
};

/// Only counts: memory comes from the C library, and goes straight back.
class HostPool final : public detail::PoolBackend {
 public:
  HostPool() : PoolBackend(Device::host()) {}

  void count(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    used_ += bytes;
    peak_ = std::max(peak_, used_);
  }

  void set_release_threshold(int64_t /*bytes*/) override {}
  void trim(int64_t /*keep_bytes*/) override {}
  PoolStatistics statistics() override {
    const std::lock_guard lock(mutex_);
    return {used_, used_, peak_, peak_};
  }

 private:
  std::mutex mutex_;
  int64_t used_ = 0;
  int64_t peak_ = 0;
};

class Allocation final : public detail::PinnedOwner {
 public:
  Allocation(int64_t bytes, std::shared_ptr<HostPool> pool)
      : bytes_(bytes), pool_(std::move(pool)) {
    // Aligned like device memory, so that the same views pass the same checks.
    if (bytes > context().properties().memory_bytes || posix_memalign(&data_, 256, bytes) != 0) {
      fail(ErrorCode::OutOfMemory, "out of memory on the host: could not allocate ", bytes,
           " bytes; drop buffers and graphs, or ask for less");
    }
    if (pool_) pool_->count(bytes_);
  }
  ~Allocation() override {
    std::free(data_);
    if (pool_) pool_->count(-bytes_);
  }

  static detail::Memory create(int64_t bytes, std::shared_ptr<HostPool> pool) {
    auto owner = std::make_shared<Allocation>(bytes, std::move(pool));
    return {owner->data_, owner};
  }
  std::vector<void*> wait_until_idle() override { return {last_writer}; }
  detail::FaultBoard& faults() override { return context().faults(); }

  /// The handle of the stream that last copied into it.
  std::atomic<void*> last_writer = nullptr;

 private:
  void* data_ = nullptr;
  int64_t bytes_;
  std::shared_ptr<HostPool> pool_;
};

class HostEvent final : public detail::EventBackend {
 public:
  HostEvent(bool timing, std::weak_ptr<Recording> recording)
      : EventBackend(Device::host(), timing), recording(std::move(recording)) {}

  bool is_done() override { return true; }
  void synchronize() override {}
  double seconds_since(EventBackend& start) override {
    return std::chrono::duration<double>(time_ - static_cast<HostEvent&>(start).time_).count();
  }

  const std::weak_ptr<Recording> recording;

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

class HostGraph final : public detail::GraphBackend {
 public:
  explicit HostGraph(std::vector<std::function<void()>> steps)
      : GraphBackend(Device::host()), steps_(std::move(steps)) {}

  void launch(detail::StreamBackend& stream) override {
    if (stream.is_capturing()) detail::fail_captured("a graph launch");
    for (const auto& step : steps_) step();
  }

 private:
  std::vector<std::function<void()>> steps_;
};

struct HostCapture final : detail::CaptureBackend {
  std::shared_ptr<detail::GraphBackend> finish() override {
    if (recording->steps.empty()) return nullptr;
    auto graph = std::make_shared<HostGraph>(std::move(recording->steps));
    graph->alarms = std::move(recording->alarms);
    return graph;
  }

  const std::shared_ptr<Recording> recording = std::make_shared<Recording>();
};

class HostStream final : public detail::StreamBackend {
 public:
  explicit HostStream(detail::ContextBackend& context) : StreamBackend(context, this) {}

  void enqueue(std::function<void()> work, const std::shared_ptr<Owner>& status = {}) {
    const auto capture = recording();
    if (!capture) return work();
    const std::lock_guard lock(capture->mutex);
    capture->steps.emplace_back([work = std::move(work), status] { work(); });
    if (auto alarm = std::dynamic_pointer_cast<detail::AlarmOwner>(status)) {
      capture->alarms.push_back(std::move(alarm));
    }
  }

  int priority() override { return 0; }

  detail::Memory allocate(int64_t bytes, const std::shared_ptr<detail::PoolBackend>& pool,
                          detail::Contents contents) override {
    detail::Memory memory = Allocation::create(bytes, std::static_pointer_cast<HostPool>(pool));
    if (contents) {
      std::memset(memory.data, 0, bytes);
      std::ranges::copy(*contents, static_cast<uint32_t*>(memory.data));
    }
    return memory;
  }

  void copy(const TensorView& destination, Rows to, const TensorView& source, Rows from) override {
    if (auto* own = dynamic_cast<Allocation*>(destination.owner.get())) own->last_writer = handle();
    enqueue([to, from, owners = std::pair(destination.owner, source.owner)] {
      for (int64_t row = 0; row < to.count; ++row) {
        std::memcpy(to.data + row * to.pitch, from.data + row * from.pitch, to.bytes);
      }
    });
  }

  void fill(const TensorView& destination, Rows rows, uint64_t pattern) override {
    enqueue([rows, pattern, owner = destination.owner] {
      for (int64_t row = 0; row < rows.count; ++row) {
        for (int64_t done = 0; done < rows.bytes; done += sizeof(pattern)) {
          std::memcpy(rows.data + row * rows.pitch + done, &pattern,
                      std::min<size_t>(sizeof(pattern), rows.bytes - done));
        }
      }
    });
  }

  void submit(std::span<const TensorView> /*operands*/,
              const std::function<void()>& work) override {
    // A replay would call it after all that it refers to has gone.
    if (is_capturing()) detail::fail_captured("submit on the host");
    work();
  }

  std::shared_ptr<detail::EventBackend> record(const EventOptions& options) override {
    return std::make_shared<HostEvent>(options.timing, recording());
  }

  // As in CUDA, waiting for a captured event draws this stream into the capture.
  void wait(detail::EventBackend& event) override {
    if (const auto steps = static_cast<HostEvent&>(event).recording.lock()) join(steps);
  }

  void wait_for_users(const std::shared_ptr<Owner>& owner) override {
    if (auto* pinned = dynamic_cast<detail::PinnedOwner*>(owner.get())) pinned->wait_and_raise();
  }
  std::shared_ptr<Owner> lend(std::shared_ptr<Owner> owner, Reuse /*reuse*/) override {
    return owner;
  }
  void release_after_work(std::shared_ptr<void> /*payload*/) noexcept override {}
  void synchronize() override {}
  bool is_capturing() override { return recording() != nullptr; }

  std::unique_ptr<detail::CaptureBackend> begin_capture(CaptureMode /*mode*/) override {
    auto capture = std::make_unique<HostCapture>();
    join(capture->recording);
    return capture;
  }

 private:
  std::shared_ptr<Recording> recording() {
    const std::lock_guard lock(mutex_);
    return recording_.lock();
  }

  void join(const std::shared_ptr<Recording>& steps) {
    const std::lock_guard lock(mutex_);
    recording_ = steps;
  }

  std::mutex mutex_;
  std::weak_ptr<Recording> recording_;  // Expires when the capture ends, however it ends.
};

class HostContext final : public detail::ContextBackend {
 public:
  HostContext()
      : ContextBackend(Device::host(),
                       {.name = "host",
                        .memory_bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)}) {
  }

  std::shared_ptr<detail::StreamBackend> create_stream(const StreamOptions& /*options*/) override {
    return std::make_shared<HostStream>(*this);
  }
  std::shared_ptr<detail::StreamBackend> wrap_stream(void* /*handle*/,
                                                     std::shared_ptr<Owner> /*owner*/) override {
    fail(ErrorCode::Unsupported, "wrap_stream: expected a CUDA context, got the host");
  }
  void require_resident(const void* /*data*/, int64_t /*bytes*/) override {}
  const std::shared_ptr<detail::PoolBackend>& default_pool() override { return pool_; }
  std::shared_ptr<detail::PoolBackend> create_pool() override {
    return std::make_shared<HostPool>();
  }
  int64_t free_memory_bytes() override {
    return std::max<int64_t>(properties().memory_bytes - pool_->statistics().used_bytes, 0);
  }
  detail::Memory allocate_pinned(int64_t bytes) override {
    return Allocation::create(bytes, nullptr);
  }
  bool is_pinned(const TensorView& /*view*/) override { return true; }
  void synchronize() override {}

 private:
  std::shared_ptr<detail::PoolBackend> pool_ = std::make_shared<HostPool>();
};

}  // namespace

detail::ContextBackend& context() {
  static auto* const instance = new HostContext;
  return *instance;
}

void enqueue(detail::StreamBackend& stream, std::function<void()> work,
             const std::shared_ptr<Owner>& status) {
  static_cast<HostStream&>(stream).enqueue(std::move(work), status);
}

}  // namespace sluice::host
