#pragma once

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

/// What multiplies attention's output, as a function of the operand `gate`.
enum class OutputGate : uint8_t { None, Sigmoid, Softplus };

/// How an AttentionPlan prepares its queries and stores its new tokens. See CacheWriteSpec.
struct Append {
  std::optional<int64_t> rotary_dim{};
  bool interleaved = false;
  bool norms_span_heads = false;
  bool normalizes_values = false;

  bool operator==(const Append&) const = default;
};

struct AttentionSpec {
  int64_t query_heads = 0;  ///< A multiple of kv_heads.
  int64_t kv_heads = 0;
  int64_t head_dim = 0;     ///< Of queries and keys: a multiple of 8, up to 512.
  int64_t max_tokens = 0;   ///< The most queries in a call.
  int64_t max_batch = 1;    ///< The most sequences in a call.
  int64_t max_context = 0;  ///< The most keys in a sequence.
  /// A multiple of 16 or a power of two if keys and values are paged pools, else 0.
  int64_t page_size = 0;
  DType dtype = DType::BF16;  ///< Of outputs: bf16 or f16.
  /// Of keys and values: e4m3, or by default `dtype`.
  std::optional<DType> cache{};
  /// A query sees no key after its own. A sequence's last query is aligned with its last key.
  bool causal = true;
  /// Unless 0, a query sees only keys less than this far from its own.
  int64_t window = 0;
  /// Unless 0, each scaled logit x becomes soft_cap * tanh(x / soft_cap).
  float soft_cap = 0;
  /// Uses only the kernels that run on every GPU.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// Of values and outputs: a multiple of 8 up to 512, and by default head_dim.
  std::optional<int64_t> value_dim{};
  /// Unless 0, keys form chunks of so many, and a causal query sees only those of its own chunk.
  int64_t chunk = 0;
  OutputGate gate = OutputGate::None;
  /// The gate has one value for each head of a token, and not one for each output.
  bool gate_per_head = false;
  /// Speculative decoding: the operand `draft_parents` makes a tree of each sequence's queries.
  bool tree = false;
  /// A query's bits depend neither on its batch, nor on how its sequence was cut into calls.
  bool batch_invariant = false;
  /// Of queries: by default `dtype`, or e4m3 beside a cache of e4m3. Hopper then prefills heads of
  /// 128 and 256 on its FP8 tensor cores.
  std::optional<DType> query{};
  /// A call first does the work of a CacheWritePlan, but leaves `query` as it is. For a paged
  /// cache. Hopper then decodes short sequences in one launch.
  std::optional<Append> append{};

  bool operator==(const AttentionSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct AttentionOperands {
  TensorView query{};
  TensorView key{};
  TensorView value{};
  TensorView output{};
  TensorView lse{};
  TensorView query_starts{};
  TensorView key_starts{};
  TensorView page_table{};
  TensorView key_lengths{};
  TensorView sinks{};
  std::optional<float> scale{};
  float key_scale = 1;
  float value_scale = 1;
  std::optional<int64_t> max_query_length{};
  TensorView gate{};
  TensorView draft_parents{};
  float query_scale = 1;
  TensorView new_key{};
  TensorView new_value{};
  TensorView slots{};
  TensorView cos_sin{};
  TensorView positions{};
  TensorView query_norm{};
  TensorView key_norm{};
  float epsilon = 1e-6F;
};

/// output = softmax(scale * query * key^T) * value for each sequence and head: prefill, chunked
/// prefill, decode or a mixture. docs/attention.md has the error bound and the limits.
///
/// Faults. PageId: that page was read as zeros. SequenceLength: that sequence was taken to have no
/// keys or, if its queries were at fault, was skipped. RowIndex: a draft's parent was not before
/// it, and was taken to be -1. With `append`, also those of a CacheWritePlan.
class AttentionPlan : public Plan<AttentionSpec, AttentionOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
