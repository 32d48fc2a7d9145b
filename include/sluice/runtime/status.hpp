#pragma once

#include <string_view>
#include <vector>

#include "sluice/runtime/stream.hpp"

namespace sluice {

/// What can be wrong with values that only the device sees. Each is one bit.
enum class Fault : uint32_t {
  MatrixIndex = 1 << 0,     ///< A group's matrix, or an expert id, is neither in the bank nor -1.
  RowCount = 1 << 1,        ///< A group's rows are negative, or past the spec's maximum.
  RowOffset = 1 << 2,       ///< A group's rows, or their scales, lie outside the operands.
  PageId = 1 << 3,          ///< A page or a slot lies outside the cache.
  SequenceLength = 1 << 4,  ///< A length or a start is out of order, or past a stated maximum.
};

/// One clause, for a message.
std::string_view describe(Fault fault);

/// The faults that a plan's work has met. That work skips what is wrong, stays within its operands
/// and goes on. Copies of a status are the same status.
class Status {
 public:
  /// With no faults. It allocates, so it cannot be captured.
  explicit Status(const Stream& stream);

  /// u32 [1] on the stream's device: the faults' bits. A graph can copy it out with its results.
  [[nodiscard]] const TensorView& view() const { return bits_; }

  /// Waits for the stream, and gives the faults since the last such call. Work that was replayed on
  /// another stream must have ended.
  [[nodiscard]] std::vector<Fault> take_blocking() const;
  /// The same, but throws InvalidArgument if there are any.
  void check_blocking() const;

 private:
  Stream stream_;
  TensorView bits_;
};

}  // namespace sluice
