#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

struct AdvanceSpec {
  int64_t page_size = 0;  ///< A multiple of 16 or a power of two, up to 2^27.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const AdvanceSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct AdvanceOperands {
  TensorView query_starts{};
  TensorView page_table{};
  TensorView lengths{};
  TensorView positions{};
  TensorView slots{};
  TensorView rejected{};
  TensorView draft_parents{};
};

/// Appends a step's tokens to their sequences: it gives the cache write its positions and slots,
/// and attention its lengths. With it, a replayed graph goes on decoding with no help from the
/// host. It first takes back the drafts that the step before rejected.
///
/// Faults. SequenceLength: a sequence would outgrow its row of the table or give back more than it
/// has, and stays as it is; or the starts are out of order or past T, and all do. PageId: a slot
/// would be negative, or 2^31 or more. RowIndex: a draft's parent was not before it, and was taken
/// to be -1.
class AdvancePlan : public Plan<AdvanceSpec, AdvanceOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
