#pragma once

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct SelectRowsState;
}

struct SelectRowsSpec {
  DType dtype = DType::BF16;  ///< Any whose elements are whole bytes.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const SelectRowsSpec&) const = default;
};

struct SelectRowsOperands {
  /// [N, K] with any row stride, or [N].
  TensorView input{};
  /// [M] of i32 or u32, on the stream's device.
  TensorView indices{};
  /// [M, K] with any row stride, or [M]. It overlaps no other operand.
  TensorView output{};
  /// Added to each index. With -1, a batch's `query_starts` from 1 on select each sequence's last.
  int32_t index_offset = 0;
};

/// Row i of the output has the bits of row indices[i] + index_offset of the input, or zeros if
/// there is no such row. That is a fault, unless the index or the sum is -1.
class SelectRowsPlan : public detail::Handle<const detail::SelectRowsState> {
 public:
  /// Checks the spec, and compiles or loads its kernel.
  SelectRowsPlan(const Stream& stream, const SelectRowsSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const SelectRowsSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const SelectRowsOperands& operands) const;

  [[nodiscard]] const SelectRowsSpec& spec() const;

  /// RowIndex: that row of the output is zeros.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
