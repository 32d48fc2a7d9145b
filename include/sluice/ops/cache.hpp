#pragma once

// What fills and rearranges the cache that an AttentionPlan reads.

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

struct CacheWriteSpec {
  int64_t query_heads = 0;  ///< 0 if there are no queries.
  int64_t kv_heads = 0;
  int64_t head_dim = 0;       ///< A multiple of 8, up to 512.
  DType dtype = DType::BF16;  ///< bf16 or f16.
  /// Of the cache: e4m3, or by default `dtype`.
  std::optional<DType> cache{};
  /// How many leading values of a head are rotated: even, and by default all. It may be 0.
  std::optional<int64_t> rotary_dim{};
  /// RoPE pairs value 2i with 2i + 1. Otherwise it pairs value i with i + rotary_dim / 2.
  bool interleaved = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// Of values: a multiple of 8 up to 512, and by default head_dim.
  std::optional<int64_t> value_dim{};
  /// query_norm and key_norm each take all of a token's heads as one row.
  bool norms_span_heads = false;
  /// Each head of values has an RMS norm with no weight. It may be no wider than a key's.
  bool normalizes_values = false;

  bool operator==(const CacheWriteSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct CacheWriteOperands {
  TensorView query{};
  TensorView key{};
  TensorView value{};
  TensorView query_output{};
  TensorView key_cache{};
  TensorView value_cache{};
  TensorView slots{};
  TensorView positions{};
  TensorView cos_sin{};
  TensorView query_norm{};
  TensorView key_norm{};
  float epsilon = 1e-6F;
  std::optional<float> key_scale{};
  std::optional<float> value_scale{};
};

/// Normalises and rotates queries and keys, and stores keys and values, in one kernel.
///
/// Faults. PageId: a slot was outside the cache, and was skipped. SequenceLength: a position was
/// outside cos_sin, and its token was not rotated. That is no fault in a token whose slot is -1.
/// Saturation: see key_scale.
class CacheWritePlan : public Plan<CacheWriteSpec, CacheWriteOperands> {
 public:
  using Plan::Plan;
};

struct PageCopySpec {
  int64_t page_size = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;       ///< A multiple of 8, up to 512.
  DType cache = DType::BF16;  ///< bf16, f16 or e4m3.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// Of values: a multiple of 8 up to 512, and by default head_dim.
  std::optional<int64_t> value_dim{};

  bool operator==(const PageCopySpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct PageCopyOperands {
  TensorView key_cache{};
  TensorView value_cache{};
  TensorView sources{};
  TensorView destinations{};
};

/// Copies whole pages within a cache, as when sequences part after a shared prefix.
///
/// Faults. PageId: a page was outside the pools, and its pair was skipped. PageConflict: a
/// destination was also in another pair, and pages may hold parts of either.
class PageCopyPlan : public Plan<PageCopySpec, PageCopyOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
