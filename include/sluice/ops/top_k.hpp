#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

struct TopKSpec {
  int64_t k = 0;  ///< Up to 4096.
  int64_t max_rows = 0;
  int64_t max_length = 0;  ///< Of a row, up to 2^24.
  /// Unless 0, as in AttentionSpec: the results are the slots of a paged cache, not positions.
  int64_t page_size = 0;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const TopKSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct TopKOperands {
  TensorView scores{};
  TensorView lengths{};
  TensorView page_table{};
  TensorView sequences{};
  TensorView output{};
};

/// The exact k largest scores of each row, in the order of their positions, and then -1 if the row
/// is shorter. Among equals the earliest win. NaN is the largest, as in torch.topk.
///
/// Faults. SequenceLength: a length or a sequence was out of range, and the row was taken to be
/// empty. PageId: a page was negative or past 2^31 slots, and its slots became -1.
class TopKPlan : public Plan<TopKSpec, TopKOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
