#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device/faults.cuh"
#include "sluice/runtime/status.hpp"

namespace sluice::detail {

/// A context's faults that nobody has heard yet. Work sets flags in pinned memory, so that the host
/// finds them with one load, and raises them on the streams that ran the plan.
class FaultBoard {
 public:
  /// One plan's flags.
  struct Alarm {
    Alarm(std::string plan, uint8_t* flags, const Stream& home)
        : plan(std::move(plan)), flags(flags), home(home) {}

    std::string plan;
    uint8_t* flags;
    Stream home;
    std::optional<Stream> replayer;  ///< Where a graph with the plan was last launched.
    std::atomic<const StreamBackend*> replayer_key = nullptr;
    bool is_closed = false;
  };

  /// It may allocate pinned memory. Call close() once the plan's work has ended.
  Alarm& open(std::string plan, const Stream& home);
  /// Faults that are not yet raised stay.
  void close(Alarm& alarm) noexcept;
  [[nodiscard]] uint8_t* bell() const { return bell_; }

  void note_replay(Alarm& alarm, const Stream& stream);
  /// Forgets these faults of one plan, which its engine has polled.
  static void silence(Alarm& alarm, uint32_t bits);

  /// Throws PlanFault for, and forgets, the faults of the stream with this handle; with none, all.
  void raise(std::optional<void*> stream);
  /// The same for calls that must be quick. It may leave a fault to a later call.
  void raise_if_rung(void* stream) {
    uint8_t* const bell = bell_.load(std::memory_order_acquire);
    if (bell != nullptr && std::atomic_ref(*bell).load(std::memory_order_relaxed) != 0)
      raise(stream);
  }

 private:
  /// Gives up closed alarms with no faults. Drop the result after the lock: it has users' streams.
  std::list<Alarm> take_finished();

  std::mutex mutex_;
  std::list<Alarm> alarms_;
  std::vector<TensorView> pages_;
  std::vector<uint8_t*> free_flags_;
  std::atomic<uint8_t*> bell_ = nullptr;
};

/// The owner of a Status whose faults are raised. Graphs look for it among what they hold.
class AlarmOwner final : public Owner {
 public:
  explicit AlarmOwner(FaultBoard::Alarm& alarm) : alarm(alarm) {}
  ~AlarmOwner() override;

  bool orders_release_after(StreamBackend& stream) override {
    return record->orders_release_after(stream);
  }

  FaultBoard::Alarm& alarm;
  std::shared_ptr<Owner> record;  ///< Of the FaultRecord.
};

}  // namespace sluice::detail

namespace sluice {

inline device::FaultRecord* record_of(const Status& status) {
  return static_cast<device::FaultRecord*>(status.view().data);
}

}  // namespace sluice
