#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

struct MergeAttentionSpec {
  int64_t heads = 0;
  int64_t value_dim = 0;      ///< Of attention's outputs: a multiple of 8, up to 512.
  DType dtype = DType::BF16;  ///< bf16 or f16.

  bool operator==(const MergeAttentionSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct MergeAttentionOperands {
  TensorView first{};
  TensorView first_lse{};
  TensorView others{};
  TensorView others_lse{};
  TensorView output{};
  TensorView lse{};
};

/// Given the outputs and LSEs of the same queries over separate sets of keys, gives those over all
/// the keys. docs/attention.md has the error bound.
class MergeAttentionPlan : public Plan<MergeAttentionSpec, MergeAttentionOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
