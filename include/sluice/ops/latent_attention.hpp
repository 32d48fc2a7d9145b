#pragma once

// Multi-head latent attention (MLA). docs/latent.md has the steps of a layer, and the limits.
//
// A token of the cache is `latent_dim` values and then `rotary_dim`, in one of three types:
//   dtype   as they are
//   e4m3    all divided by one `cache_scale`
//   u8      DeepSeek V3.2's 656 bytes: 512 e4m3, an f32 scale for each 128, then the rest in bf16

#include <optional>

#include "sluice/formats/matrix.hpp"
#include "sluice/ops/plan.hpp"

namespace sluice {

struct LatentAttentionSpec {
  int64_t heads = 0;
  int64_t latent_dim = 512;   ///< A multiple of 8, up to 512.
  int64_t rotary_dim = 64;    ///< A multiple of 8, up to 64. It may be 0.
  int64_t max_tokens = 0;     ///< The most queries in a call.
  int64_t max_batch = 1;      ///< The most sequences in a call, unless it is sparse.
  int64_t max_context = 0;    ///< The most keys in a sequence, or slots in a list.
  int64_t page_size = 0;      ///< A multiple of 16, or a power of two.
  DType dtype = DType::BF16;  ///< Of queries and outputs: bf16 or f16.
  /// e4m3, u8, or by default `dtype`.
  std::optional<DType> cache{};
  /// A query sees no key after its own. A sequence's last query is aligned with its last key.
  bool causal = true;
  /// Each query sees the slots of its own list, and nothing else.
  bool sparse = false;
  /// Uses only the kernels that run on every GPU.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  // As in AttentionSpec.
  bool tree = false;
  bool batch_invariant = false;

  bool operator==(const LatentAttentionSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LatentAttentionOperands {
  TensorView query{};
  TensorView cache{};
  TensorView output{};
  TensorView lse{};
  TensorView query_starts{};
  TensorView page_table{};
  TensorView key_lengths{};
  TensorView slots{};
  TensorView list_lengths{};
  TensorView sinks{};
  std::optional<float> scale{};
  float cache_scale = 1;
  std::optional<int64_t> max_query_length{};
  TensorView draft_parents{};
};

/// MLA in its absorbed form: attention of all heads over one paged cache, whose tokens are the keys
/// and whose latents are the values.
///
/// Faults. PageId: that page or slot was read as zeros. SequenceLength, RowIndex: as in
/// AttentionPlan.
class LatentAttentionPlan : public Plan<LatentAttentionSpec, LatentAttentionOperands> {
 public:
  using Plan::Plan;
};

struct LatentWriteSpec {
  int64_t heads = 0;  ///< 0 if there are no queries to rotate.
  // As in LatentAttentionSpec.
  int64_t latent_dim = 512;
  int64_t rotary_dim = 64;
  DType dtype = DType::BF16;
  std::optional<DType> cache{};
  /// False leaves the rotary parts as they come, as in Kimi Linear.
  bool rotates = true;
  /// RoPE pairs value 2i with 2i + 1, as in DeepSeek. Otherwise it pairs i with i + rotary_dim / 2.
  bool interleaved = true;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// Of a query, before its rotary part. Unless it is 0, queries come whole and leave absorbed.
  int64_t plain_dim = 0;
  // Of `kv_b_proj`, as in HeadLinearSpec. The keys' rows are the first of each head's.
  WeightFormat format = WeightFormat::BF16;
  std::optional<int64_t> head_rows{};

  bool operator==(const LatentWriteSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LatentWriteOperands {
  TensorView latent{};
  TensorView query{};
  TensorView query_output{};
  TensorView cache{};
  TensorView slots{};
  TensorView positions{};
  TensorView cos_sin{};
  TensorView norm{};
  float epsilon = 1e-6F;
  std::optional<float> cache_scale{};
  MatrixView weight{};
};

/// Normalises latents, rotates the rotary parts of keys and queries, and stores the tokens, in one
/// kernel, which can also absorb the queries. Its faults are those of CacheWritePlan.
class LatentWritePlan : public Plan<LatentWriteSpec, LatentWriteOperands> {
 public:
  using Plan::Plan;
};

struct LatentGatherSpec {
  // As in LatentAttentionSpec.
  int64_t latent_dim = 512;
  int64_t rotary_dim = 64;
  int64_t page_size = 0;
  DType dtype = DType::BF16;
  std::optional<DType> cache{};
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const LatentGatherSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LatentGatherOperands {
  TensorView cache{};
  TensorView page_table{};
  TensorView key_starts{};
  TensorView first_keys{};
  TensorView latent{};
  TensorView rotary{};
  float cache_scale = 1;
};

/// Copies cached tokens into packed rows of `dtype`, for prefill in the expanded form.
///
/// Faults. PageId: a page was outside the cache. SequenceLength: the starts were out of order or
/// past the output, or a key was past its row of the table. Such keys become zeros.
class LatentGatherPlan : public Plan<LatentGatherSpec, LatentGatherOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
