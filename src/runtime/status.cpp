#include "sluice/runtime/status.hpp"

#include <bit>
#include <utility>

#include "core/fail.hpp"
#include "runtime/backend.hpp"
#include "runtime/operands.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {
namespace {

struct FaultText {
  std::string_view name;
  std::string_view cause;
};

/// In the order of the bits.
constexpr auto kFaultTexts = std::to_array<FaultText>({
    {"MatrixIndex",
     "a matrix index, expert or adapter is neither in its bank nor -1, or a rank is not allowed"},
    {"RowCount", "a group's row count is negative or past the maximum"},
    {"RowOffset", "a group's rows lie outside the operands"},
    {"PageId", "a page or a slot lies outside the cache"},
    {"SequenceLength", "a length or a start is out of order or past the maximum"},
    {"PageConflict", "one copy writes a page that another reads or writes"},
    {"RowIndex", "an id or an index is neither a row of the table nor -1"},
    {"NoDistribution", "a row has only NaN and -infinity, or a parameter that has no meaning"},
    {"Scale", "the output's global scale is not positive and finite; fill it before execute"},
    {"Saturation", "a key or value is past e4m3's 448; give key_scale and value_scale"},
    {"StateSlot", "a slot of state is neither in the pool nor -1"},
    {"SlotConflict", "a sequence or a snapshot writes a slot that another reads or writes"},
});
static_assert(static_cast<uint32_t>(Fault::SlotConflict) == 1 << (kFaultTexts.size() - 1));
static_assert(static_cast<uint32_t>(device::Fault::SlotConflict) == 1 << (kFaultTexts.size() - 1));

FaultText text_of(Fault fault) {
  const auto bit = static_cast<uint32_t>(fault);
  const size_t index = std::countr_zero(bit);
  return std::has_single_bit(bit) && index < kFaultTexts.size() ? kFaultTexts[index]
                                                                : FaultText{"unknown", "unknown"};
}

}  // namespace

std::string_view name(Fault fault) { return text_of(fault).name; }

std::string_view describe(Fault fault) { return text_of(fault).cause; }

Status::Status(const Stream& stream, std::string plan, bool is_polled)
    : stream_(stream), plan_(std::move(plan)) {
  detail::ContextBackend& context = stream.backend().context();
  std::shared_ptr<detail::AlarmOwner> alarm;
  std::array<uint8_t*, 2> flags_and_bell{};
  if (!is_polled) {
    alarm = std::make_shared<detail::AlarmOwner>(context.faults().open(plan_, stream));
    flags_and_bell = {alarm->alarm.flags, context.faults().bell()};
  }
  const auto words = std::bit_cast<std::array<uint32_t, 4>>(flags_and_bell);
  const std::array contents{0U, 0U, words[0], words[1], words[2], words[3]};
  static_assert(sizeof(contents) == sizeof(device::FaultRecord));
  auto [data, owner] =
      stream.backend().allocate(sizeof(contents), context.default_pool(), contents);
  if (alarm) alarm->record = std::exchange(owner, alarm);
  bits_ = TensorView::contiguous(data, DType::U32, {1}, stream.device(), owner);
}

std::vector<Fault> Status::take_blocking() const {
  require_not_capturing("take_blocking", stream_);
  uint32_t bits = 0;
  const auto word = [](void* data) { return detail::Rows{static_cast<std::byte*>(data), 1, 4, 4}; };
  // The public calls would raise the faults.
  stream_.backend().copy({}, word(&bits), bits_, word(bits_.data));
  stream_.backend().synchronize();
  if (bits != 0) stream_.fill_bytes(bits_, 0);
  if (auto* owner = dynamic_cast<detail::AlarmOwner*>(bits_.owner.get())) {
    detail::FaultBoard::silence(owner->alarm, bits);
  }
  std::vector<Fault> faults;
  for (; bits != 0; bits &= bits - 1) faults.push_back(static_cast<Fault>(bits & -bits));
  return faults;
}

void Status::check_blocking() const {
  std::string causes;
  for (const Fault fault : take_blocking()) {
    causes += concat(causes.empty() ? "" : "; ", describe(fault));
  }
  require(causes.empty(), plan_, ": work was skipped, because ", causes);
}

}  // namespace sluice
