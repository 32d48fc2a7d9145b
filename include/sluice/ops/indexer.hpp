#pragma once

// The indexer of sparse attention, which scores every earlier token for each query, in FP8.
// docs/sparse.md has the steps of a layer, the limits and the error bound.

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

struct IndexerWriteSpec {
  int64_t heads = 0;          ///< Of the queries, up to 128. Keys have one.
  int64_t head_dim = 128;     ///< A multiple of 16, up to 128.
  int64_t rotary_dim = 64;    ///< How many leading values are rotated: even. It may be 0.
  DType dtype = DType::BF16;  ///< bf16 or f16.
  /// RoPE pairs value 2i with 2i + 1, as in GLM. Otherwise it pairs i with i + rotary_dim / 2.
  bool interleaved = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const IndexerWriteSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct IndexerWriteOperands {
  TensorView key{};
  TensorView query{};
  TensorView weights{};
  TensorView key_cache{};
  TensorView key_scales{};
  TensorView query_output{};
  TensorView weights_output{};
  TensorView slots{};
  TensorView positions{};
  TensorView cos_sin{};
  TensorView norm{};
  TensorView norm_bias{};
  float epsilon = 1e-6F;
};

/// Normalises keys, rotates keys and queries, quantises both to e4m3, and stores the keys, in one
/// kernel. Its faults are PageId and SequenceLength, as in CacheWritePlan.
class IndexerWritePlan : public Plan<IndexerWriteSpec, IndexerWriteOperands> {
 public:
  using Plan::Plan;
};

struct IndexerScoresSpec {
  int64_t heads = 0;       ///< Up to 128.
  int64_t head_dim = 128;  ///< A multiple of 16, up to 128.
  int64_t page_size = 0;   ///< A multiple of 16, or a power of two.
  /// Uses only the kernel that runs on every GPU.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const IndexerScoresSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct IndexerScoresOperands {
  TensorView query{};
  TensorView weights{};
  TensorView key_cache{};
  TensorView key_scales{};
  TensorView page_table{};
  TensorView key_lengths{};
  TensorView query_starts{};
  TensorView scores{};
  TensorView lengths{};
  TensorView sequences{};
  std::optional<int64_t> max_query_length{};
};

/// scores[t, s] = key_scales[s] * the sum over heads of weights[t, h] * relu(query[t, h] . key[s]),
/// for each key s of token t's sequence up to its own.
///
/// Faults. PageId: that page was read as zeros. SequenceLength: as in AttentionPlan.
class IndexerScoresPlan : public Plan<IndexerScoresSpec, IndexerScoresOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
