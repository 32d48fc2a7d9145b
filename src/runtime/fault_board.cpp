#include "runtime/fault_board.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "core/fail.hpp"
#include "runtime/backend.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::detail {
namespace {

constexpr int kFlagsOfAlarm = 32;
constexpr int kFlagPageBytes = 16 << 10;

uint32_t read_flags(const FaultBoard::Alarm& alarm) {
  uint32_t bits = 0;
  for (int i = 0; i < kFlagsOfAlarm; ++i) {
    bits |= uint32_t{std::atomic_ref(alarm.flags[i]).load()} << i;
  }
  return bits;
}

}  // namespace

FaultBoard::Alarm& FaultBoard::open(std::string plan, const Stream& home) {
  std::unique_lock lock(mutex_);
  if (free_flags_.empty()) {
    lock.unlock();  // Allocating carries out delayed releases, which may close alarms.
    const TensorView page = home.context().allocate_pinned(DType::U8, {kFlagPageBytes});
    auto* const bytes = static_cast<uint8_t*>(page.data);
    std::memset(bytes, 0, kFlagPageBytes);
    lock.lock();
    pages_.push_back(page);
    if (bell_ == nullptr) bell_ = bytes;
    for (int at = kFlagsOfAlarm; at < kFlagPageBytes; at += kFlagsOfAlarm) {
      free_flags_.push_back(bytes + at);
    }
  }
  Alarm& alarm = alarms_.emplace_back(std::move(plan), free_flags_.back(), home);
  free_flags_.pop_back();
  return alarm;
}

void FaultBoard::close(Alarm& alarm) noexcept {
  std::list<Alarm> finished;
  const std::lock_guard lock(mutex_);
  alarm.is_closed = true;
  finished = take_finished();
}

std::list<FaultBoard::Alarm> FaultBoard::take_finished() {
  std::list<Alarm> finished;
  for (auto next = alarms_.begin(); next != alarms_.end();) {
    const auto alarm = next++;
    if (!alarm->is_closed || read_flags(*alarm) != 0) continue;
    free_flags_.push_back(alarm->flags);
    finished.splice(finished.end(), alarms_, alarm);
  }
  return finished;
}

void FaultBoard::note_replay(Alarm& alarm, const Stream& stream) {
  if (alarm.replayer_key == &stream.backend()) return;
  std::optional<Stream> previous;
  const std::lock_guard lock(mutex_);
  previous = std::exchange(alarm.replayer, stream);
  alarm.replayer_key = &stream.backend();
}

void FaultBoard::silence(Alarm& alarm, uint32_t bits) {
  for (; bits != 0; bits &= bits - 1) std::atomic_ref(alarm.flags[std::countr_zero(bits)]) = 0;
}

void FaultBoard::raise(std::optional<void*> stream) {
  std::list<Alarm> finished;
  // The bell is silent only while this lock is held, or if no flag is set.
  const std::lock_guard lock(mutex_);
  if (bell_ == nullptr) return;
  const std::atomic_ref bell(*bell_);
  if (bell.load() == 0) return;
  bell = 0;
  std::string message;
  for (Alarm& alarm : alarms_) {
    const uint32_t bits = read_flags(alarm);
    if (bits == 0) continue;
    if (stream && *stream != alarm.home.native_handle() &&
        !(alarm.replayer && *stream == alarm.replayer->native_handle())) {
      bell = 1;
      continue;
    }
    silence(alarm, bits);
    for (uint32_t rest = bits; rest != 0; rest &= rest - 1) {
      const auto fault = static_cast<Fault>(rest & -rest);
      message += concat(message.empty() ? "" : "; ", alarm.plan, " met the fault ", name(fault),
                        " in earlier work: ", describe(fault));
    }
  }
  finished = take_finished();
  if (!message.empty()) fail(ErrorCode::PlanFault, message);
}

AlarmOwner::~AlarmOwner() {
  // A copy, as the alarm and its stream may be gone before the call returns.
  const Stream home = alarm.home;
  FaultBoard& board = home.backend().context().faults();
  home.backend().release_after_work(
      {&alarm, [&board](FaultBoard::Alarm* ended) { board.close(*ended); }});
}

}  // namespace sluice::detail
