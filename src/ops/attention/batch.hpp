#pragma once

// What attention's kernels, its reference and its cache share on the host.

#include "attention/core_spec.hpp"
#include "attention/kernels/sequences.cuh"
#include "plan/operand_table.hpp"
#include "sluice/ops/latent_attention.hpp"
#include "sluice/ops/sparse_attention.hpp"

namespace sluice::attention {

constexpr int64_t kMostContext = 1 << 27;

/// bf16 or f16, with a cache of the same type or of e4m3.
void require_types(DType dtype, std::optional<DType> cache);

/// A multiple of 8, up to 512.
void require_head_dim(const char* name, int64_t dim);

void require_heads(int64_t query_heads, int64_t kv_heads);
void require_max_tokens(int64_t max_tokens, int64_t heads);
void require_soft_cap(float soft_cap);
/// A multiple of 16 or a power of two, up to kMostContext.
bool is_page_size(int64_t page_size);
/// `also` starts the message with what else the caller takes.
void require_page_size(int64_t page_size, const char* also = "");
/// A slot is an i32 that is not negative.
void require_slots(const char* name, int64_t pages, int64_t page_size);
/// The kernels reach a token's heads with 32-bit offsets.
void require_near_heads(int64_t kv_heads, const TensorView& key, const TensorView& value);
/// Without query_starts, the sequences have equal shares of the operand's rows.
void require_equal_shares(const char* name, const TensorView& rows, int64_t sequences,
                          const TensorView& query_starts, std::optional<int64_t> max_query_length);

/// The operand of a spec with `tree`. Its form needs the symbols `tree` and `drafts`.
OperandRow draft_parents_row(const TensorView& draft_parents);

/// Of any spec with the two sizes.
int64_t value_dim(const auto& spec) { return spec.value_dim.value_or(spec.head_dim); }

inline bool gates_each_output(const AttentionSpec& spec) {
  return spec.gate != OutputGate::None && !spec.gate_per_head;
}

/// Each attention plan's spec and valid operands, as the core takes them.
inline CoreSpec core_spec(const AttentionSpec& spec) { return spec; }
CoreSpec core_spec(const LatentAttentionSpec& spec);
CoreSpec core_spec(const SparseAttentionSpec& spec);
inline const AttentionOperands& core_operands(const AttentionOperands& operands) {
  return operands;
}
AttentionOperands core_operands(const LatentAttentionOperands& operands);
AttentionOperands core_operands(const SparseAttentionOperands& operands);

/// The sequences of valid operands.
device::attention::Batch batch_of(const CoreSpec& spec, const AttentionOperands& operands);

/// What the dot product of a query and a stored key is multiplied by.
double logit_scale(const AttentionSpec& spec, const AttentionOperands& operands);

}  // namespace sluice::attention
