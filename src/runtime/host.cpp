#include "runtime/host.hpp"

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/sizes.hpp"

namespace sluice::host {
namespace {

using detail::Rows;
using Recording = std::vector<std::function<void()>>;

class Allocation final : public detail::PinnedOwner {
 public:
  explicit Allocation(int64_t bytes) {
    // Aligned like device memory, so that the same views pass the same checks.
    if (posix_memalign(&data_, 256, bytes) != 0) {
      fail(ErrorCode::OutOfMemory, "out of host memory: could not allocate ", bytes, " bytes");
    }
  }
  ~Allocation() override { std::free(data_); }

  static detail::Memory create(int64_t bytes) {
    auto owner = std::make_shared<Allocation>(bytes);
    return {owner->data_, owner};
  }
  void wait_until_idle() override {}

 private:
  void* data_ = nullptr;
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
  explicit HostGraph(Recording steps) : GraphBackend(Device::host()), steps_(std::move(steps)) {}

  void launch(detail::StreamBackend& /*stream*/) override {
    for (const auto& step : steps_) step();
  }

 private:
  Recording steps_;
};

class HostStream final : public detail::StreamBackend {
 public:
  explicit HostStream(detail::ContextBackend& context) : StreamBackend(context, this) {}

  void enqueue(std::function<void()> work) {
    if (const auto steps = recording()) {
      const std::lock_guard lock(mutex_);
      steps->push_back(std::move(work));
    } else {
      work();
    }
  }

  detail::Memory allocate(int64_t bytes) override { return Allocation::create(bytes); }

  void copy(const TensorView& destination, Rows to, const TensorView& source, Rows from) override {
    enqueue([to, from, owners = std::pair(destination.owner, source.owner)] {
      for (int64_t row = 0; row < to.count; ++row) {
        std::memcpy(to.data + row * to.pitch, from.data + row * from.pitch, to.bytes);
      }
    });
  }

  void fill(const TensorView& destination, Rows rows, uint8_t byte) override {
    enqueue([rows, byte, owner = destination.owner] {
      for (int64_t row = 0; row < rows.count; ++row) {
        std::memset(rows.data + row * rows.pitch, byte, rows.bytes);
      }
    });
  }

  std::shared_ptr<detail::EventBackend> record(const EventOptions& options) override {
    return std::make_shared<HostEvent>(options.timing, recording());
  }

  // As in CUDA, waiting for a captured event draws this stream into the capture.
  void wait(detail::EventBackend& event) override {
    if (const auto steps = static_cast<HostEvent&>(event).recording.lock()) join(steps);
  }

  void synchronize() override {}
  bool is_capturing() override { return recording() != nullptr; }

  std::shared_ptr<detail::GraphBackend> capture(const std::function<void()>& body) override {
    const auto steps = std::make_shared<Recording>();
    join(steps);
    body();
    return steps->empty() ? nullptr : std::make_shared<HostGraph>(std::move(*steps));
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
  HostContext() : ContextBackend(Device::host(), {.name = "host"}) {}

  std::shared_ptr<detail::StreamBackend> create_stream() override {
    return std::make_shared<HostStream>(*this);
  }
  detail::Memory allocate_pinned(int64_t bytes) override { return Allocation::create(bytes); }
  bool is_pinned(const TensorView& /*view*/) override { return true; }
  void synchronize() override {}
};

}  // namespace

detail::ContextBackend& context() {
  static auto* const instance = new HostContext;
  return *instance;
}

void enqueue(detail::StreamBackend& stream, std::function<void()> work) {
  static_cast<HostStream&>(stream).enqueue(std::move(work));
}

}  // namespace sluice::host
