#pragma once

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct AdvanceState;
}

struct AdvanceSpec {
  int64_t page_size = 0;  ///< A power of two, up to 2^20.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const AdvanceSpec&) const = default;
};

/// All are i32 or u32 on the stream's device, for B sequences and T rows of tokens.
struct AdvanceOperands {
  /// [B + 1]: sequence b's new tokens are the rows from its start up to the next one's.
  TensorView query_starts{};
  /// [B, P], with any row stride: each sequence's pages, in order.
  TensorView page_table{};
  /// [B]: the tokens that each sequence has in the cache. The new ones are added to it.
  TensorView lengths{};
  /// [T]: receives each token's index in its sequence, or 0 for a row that is in none.
  TensorView positions{};
  /// [T]: receives each token's page * page_size + position % page_size, or -1.
  TensorView slots{};
};

/// Appends a step's tokens to their sequences: it gives the cache write its positions and slots,
/// and attention its lengths. With it, a replayed graph goes on decoding with no help from the
/// host.
class AdvancePlan : public detail::Handle<const detail::AdvanceState> {
 public:
  /// Checks the spec, and compiles or loads its kernel. It cannot be captured.
  AdvancePlan(const Stream& stream, const AdvanceSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const AdvanceSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const AdvanceOperands& operands) const;

  [[nodiscard]] const AdvanceSpec& spec() const;

  /// SequenceLength: a sequence would outgrow its row of the table, and stays as it is; or the
  /// starts are out of order or past T, and all do. PageId: a slot would not be from 0 to 2^31 - 1.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
