#pragma once

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

struct SparseAttentionSpec {
  int64_t query_heads = 0;  ///< A multiple of kv_heads.
  int64_t kv_heads = 0;
  int64_t head_dim = 0;     ///< Of queries and keys: a multiple of 8, up to 512.
  int64_t max_tokens = 0;   ///< The most queries in a call.
  int64_t max_context = 0;  ///< The most slots in a list.
  // As in AttentionSpec.
  DType dtype = DType::BF16;
  std::optional<DType> cache{};
  float soft_cap = 0;
  bool portable = false;
  bool poll_faults = false;
  std::optional<int64_t> value_dim{};
  bool batch_invariant = false;

  bool operator==(const SparseAttentionSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct SparseAttentionOperands {
  TensorView query{};
  TensorView key{};
  TensorView value{};
  TensorView output{};
  TensorView lse{};
  TensorView slots{};
  TensorView list_lengths{};
  TensorView sinks{};
  std::optional<float> scale{};
  float key_scale = 1;
  float value_scale = 1;
};

/// Grouped-query attention in which each token sees its own list of the cache's slots. For MLA, see
/// LatentAttentionSpec::sparse.
///
/// Faults. PageId: a slot was outside the cache, and was read as zeros. SequenceLength: a length
/// was past its list, which was taken to be empty.
class SparseAttentionPlan : public Plan<SparseAttentionSpec, SparseAttentionOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
