#pragma once

// What a kind of device provides. The public classes check arguments, so backends need not.

#include <functional>
#include <memory>

#include "sluice/core/tensor.hpp"
#include "sluice/runtime/device.hpp"
#include "sluice/runtime/event.hpp"

namespace sluice::detail {

struct Memory {
  void* data = nullptr;
  std::shared_ptr<Owner> owner;
};

/// A view as equally spaced runs of bytes.
struct Rows {
  std::byte* data;
  int64_t count;
  int64_t bytes;
  int64_t pitch;
};

class PinnedOwner : public Owner {
 public:
  /// Waits for the enqueued work that uses this memory.
  virtual void wait_until_idle() = 0;
};

class ContextBackend {
 public:
  ContextBackend(Device device, DeviceProperties properties)
      : device_(device), properties_(std::move(properties)) {}
  virtual ~ContextBackend() = default;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const DeviceProperties& properties() const { return properties_; }

  virtual std::shared_ptr<StreamBackend> create_stream() = 0;
  /// The owner is a PinnedOwner.
  virtual Memory allocate_pinned(int64_t bytes) = 0;
  /// Whether a stream can copy this host memory without blocking.
  virtual bool is_pinned(const TensorView& view) = 0;
  virtual void synchronize() = 0;

 private:
  Device device_;
  DeviceProperties properties_;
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
};

class GraphBackend {
 public:
  explicit GraphBackend(Device device) : device(device) {}
  virtual ~GraphBackend() = default;

  virtual void launch(StreamBackend& stream) = 0;

  const Device device;
};

class StreamBackend : public std::enable_shared_from_this<StreamBackend> {
 public:
  StreamBackend(ContextBackend& context, void* handle) : context_(context), handle_(handle) {}
  virtual ~StreamBackend() = default;

  [[nodiscard]] ContextBackend& context() const { return context_; }
  [[nodiscard]] void* handle() const { return handle_; }

  virtual Memory allocate(int64_t bytes) = 0;
  virtual void copy(const TensorView& destination, Rows to, const TensorView& source,
                    Rows from) = 0;
  virtual void fill(const TensorView& destination, Rows rows, uint8_t byte) = 0;
  virtual std::shared_ptr<EventBackend> record(const EventOptions& options) = 0;
  virtual void wait(EventBackend& event) = 0;
  virtual void synchronize() = 0;
  virtual bool is_capturing() = 0;
  virtual std::shared_ptr<GraphBackend> capture(const std::function<void()>& body) = 0;

 private:
  ContextBackend& context_;
  void* handle_;
};

}  // namespace sluice::detail
