#pragma once

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

struct CacheMoveSpec {
  /// 0 for a cache with no axis of heads and no values: a latent cache, or an indexer's.
  int64_t kv_heads = 0;
  /// The length of key_cache's last axis: a multiple of 8, up to 4096.
  int64_t head_dim = 0;
  DType cache = DType::BF16;  ///< bf16, f16, e4m3 or u8.
  /// Of values: a multiple of 8 up to 4096, and by default head_dim.
  std::optional<int64_t> value_dim{};
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const CacheMoveSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct CacheMoveOperands {
  TensorView key_cache{};
  TensorView value_cache{};
  TensorView key_scales{};
  TensorView slots{};
  TensorView path{};
  TensorView query_starts{};
};

/// Once a tree of drafts is verified, moves the accepted ones to the slots of the first drafts, so
/// that an AdvancePlan can take back the rest. Pools with an axis of layers take one launch.
///
/// Faults. RowIndex: a path does not rise, or leaves its sequence's rows. SequenceLength: those
/// rows are not among the slots. Either way that sequence stays as it is. PageId: a slot was
/// outside the cache, and its move was skipped.
class CacheMovePlan : public Plan<CacheMoveSpec, CacheMoveOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
