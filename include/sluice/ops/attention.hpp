#pragma once

#include <optional>

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct AttentionState;
}

struct AttentionSpec {
  int64_t query_heads = 0;  ///< A multiple of kv_heads.
  int64_t kv_heads = 0;
  int64_t head_dim = 0;     ///< 32, 64, 80, 96, 128, 256 or 512.
  int64_t max_tokens = 0;   ///< The most queries in a call.
  int64_t max_batch = 1;    ///< The most sequences in a call.
  int64_t max_context = 0;  ///< The most keys in a sequence.
  /// A power of two if keys and values are paged pools, else 0.
  int64_t page_size = 0;
  DType dtype = DType::BF16;  ///< Of queries and outputs: bf16 or f16.
  /// Of keys and values: e4m3, or by default `dtype`.
  std::optional<DType> cache{};
  /// A query sees no key after its own. A sequence's last query is aligned with its last key.
  bool causal = true;
  /// Unless 0, a query sees only keys less than this far from its own.
  int64_t window = 0;
  /// Unless 0, each scaled logit x becomes soft_cap * tanh(x / soft_cap).
  float soft_cap = 0;
  /// Uses only the kernels that run on every card.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const AttentionSpec&) const = default;
};

/// A head's values are consecutive. In query, key, value and output, every head starts on a 16-byte
/// boundary. Starts, lengths and pages are int32 or uint32 on the device.
struct AttentionOperands {
  TensorView query{};  ///< [tokens, query_heads, head_dim]
  /// [keys, kv_heads, head_dim], or pools [pages, page_size, kv_heads, head_dim].
  TensorView key{};
  TensorView value{};
  /// As query. Rows that belong to no sequence are left as they are.
  TensorView output{};
  /// f32 [tokens, query_heads]: the natural log of each softmax's denominator. Optional.
  TensorView lse{};
  /// [batch + 1]. Without it, the sequences have equal shares of the tokens.
  TensorView query_starts{};
  /// [batch + 1], for keys that are not paged. Without it, they are one sequence.
  TensorView key_starts{};
  /// [batch, most pages] and [batch], for paged keys.
  TensorView page_table{};
  TensorView key_lengths{};
  /// [query_heads] in f32 or `dtype`: one more logit in each softmax, with no value. Optional.
  TensorView sinks{};
  /// Multiplies the logits; by default 1 / sqrt(head_dim). All three scales are positive.
  std::optional<float> scale{};
  /// What the stored keys and values are multiplied by.
  float key_scale = 1;
  float value_scale = 1;
  /// A promise about query_starts. With 1, only the decode kernel is launched.
  std::optional<int64_t> max_query_length{};
};

/// output = softmax(scale * query * key^T) * value for each sequence and head: prefill, chunked
/// prefill, decode or a mixture. docs/attention.md has the error bound and the limits.
class AttentionPlan : public detail::Handle<const detail::AttentionState> {
 public:
  /// Checks the spec, and compiles or loads its kernels. It cannot be captured.
  AttentionPlan(const Stream& stream, const AttentionSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const AttentionSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const AttentionOperands& operands) const;

  [[nodiscard]] const AttentionSpec& spec() const;

  /// PageId: that page was read as zeros. SequenceLength: that sequence was taken to have no keys
  /// or, if its queries were at fault, was skipped.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
