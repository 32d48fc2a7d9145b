#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sluice/runtime/stream.hpp"

namespace sluice {

/// What can be wrong with values that only the device sees. Each is one bit.
enum class Fault : uint32_t {
  MatrixIndex = 1 << 0,     ///< A matrix, expert or adapter is neither in its bank nor -1.
  RowCount = 1 << 1,        ///< A group's rows are negative, or past the spec's maximum.
  RowOffset = 1 << 2,       ///< A group's rows, or their scales, lie outside the operands.
  PageId = 1 << 3,          ///< A page or a slot lies outside the cache.
  SequenceLength = 1 << 4,  ///< A length or a start is out of order, or past a stated maximum.
  PageConflict = 1 << 5,    ///< One copy writes a page that another reads or writes.
  RowIndex = 1 << 6,        ///< A token id, or a row's index, is neither in the table nor -1.
  NoDistribution = 1 << 7,  ///< A row has no logit above -infinity, or a meaningless parameter.
  Scale = 1 << 8,           ///< A scale that the caller must set is not positive and finite.
  Saturation = 1 << 9,      ///< A key or value is too large for an FP8 cache with no scale.
  StateSlot = 1 << 10,      ///< A slot of recurrent state is neither in the pool nor -1.
  SlotConflict = 1 << 11,   ///< One call writes a slot of state that it also uses elsewhere.
};

/// As it is spelt above, or "unknown".
std::string_view name(Fault fault);
/// One clause, for a message.
std::string_view describe(Fault fault);

/// The faults that a plan's work has met. That work skips what is wrong, stays within its operands
/// and goes on. Copies of a status are the same status.
///
/// Unless the plan's spec has `poll_faults`, a fault is also thrown once, as a PlanFault: by the
/// next synchronisation of the stream, or the first execute or graph launch on it that sees the
/// fault.
class Status {
 public:
  /// For plans. Errors name `plan`.
  Status(const Stream& stream, std::string plan, bool is_polled);

  /// u32 [1] on the stream's device: the faults' bits. A graph can copy it out with its results.
  [[nodiscard]] const TensorView& view() const { return bits_; }

  /// Waits for the stream, and gives the faults since the last such call, which are then not
  /// thrown. Work that was replayed on another stream must have ended.
  [[nodiscard]] std::vector<Fault> take_blocking() const;
  /// The same, but throws InvalidArgument if there are any.
  void check_blocking() const;

 private:
  Stream stream_;
  std::string plan_;
  TensorView bits_;
};

}  // namespace sluice
