#include "ops/attention/batch.hpp"

#include <bit>
#include <cmath>

#include "core/sizes.hpp"
#include "runtime/vectors.hpp"

namespace sluice::attention {

void require_types(DType dtype, std::optional<DType> cache) {
  require(dtype == DType::BF16 || dtype == DType::F16, "dtype: expected bf16 or f16, got ", dtype);
  const DType stored = cache.value_or(dtype);
  require(stored == dtype || stored == DType::E4M3, "cache: expected ", dtype, " or e4m3, got ",
          stored);
}

void require_head_dim(const char* name, int64_t dim) {
  require(dim >= 8 && dim <= 512 && dim % 8 == 0, name,
          ": expected a multiple of 8 up to 512, got ", dim);
}

void require_heads(int64_t query_heads, int64_t kv_heads) {
  require_range("kv_heads", kv_heads, 1, 1024);
  require_range("query_heads", query_heads, 1, 1024);
  require(query_heads % kv_heads == 0, "query_heads: expected a multiple of the ", kv_heads,
          " kv_heads, got ", query_heads);
}

void require_max_tokens(int64_t max_tokens, int64_t heads) {
  require_range("max_tokens", max_tokens, 1, std::min(int64_t{1} << 24, (1 << 30) / heads));
}

void require_soft_cap(float soft_cap) {
  require(soft_cap == 0 || (soft_cap >= kScaleRange.least && soft_cap <= kScaleRange.most),
          "soft_cap: expected ", kScaleRange.text, ", got ", soft_cap);
}

bool is_page_size(int64_t page_size) {
  return page_size > 0 && page_size <= kMostContext &&
         (page_size % 16 == 0 || std::has_single_bit<uint64_t>(page_size));
}

void require_page_size(int64_t page_size, const char* also) {
  require(is_page_size(page_size), "page_size: expected ", also,
          "a power of two or a multiple of 16, up to 2^27, got ", page_size);
}

void require_slots(const char* name, int64_t pages, int64_t page_size) {
  require(pages * page_size < int64_t{1} << 31, name, ": expected under 2^31 slots, got ", pages,
          " pages of ", page_size);
}

void require_near_heads(int64_t kv_heads, const TensorView& key, const TensorView& value) {
  for (const auto& [name, view] : {std::pair{"key", &key}, {"value", &value}}) {
    require(
        view->shape[0] == 0 || kv_heads * pitch_of(*view, view->rank() - 2) < (int64_t{1} << 34),
        name, ": expected a token's heads to lie within 2^34 bytes, got strides ", view->strides);
  }
}

void require_equal_shares(const char* name, const TensorView& rows, int64_t sequences,
                          const TensorView& query_starts, std::optional<int64_t> max_query_length) {
  if (query_starts.is_set()) return;
  const int64_t tokens = rows.shape[0];
  require(sequences > 0 ? tokens % sequences == 0 : tokens == 0, name,
          ": expected a multiple of the ", sequences, " sequences, or query_starts, got ", rows);
  const int64_t longest = max_query_length.value_or(tokens);
  require(sequences == 0 || tokens / sequences <= longest, name,
          ": expected at most max_query_length, ", longest, ", for each of ", sequences,
          " sequences, got ", rows);
}

OperandRow draft_parents_row(const TensorView& draft_parents) {
  return reads("draft_parents", draft_parents, "index[sequences, drafts] with tree",
               "As in RejectionSamplePlan, for up to 64 drafts. Query 0 is the last token, and "
               "query i + 1 is draft i. A sequence with more queries is causal.");
}

device::attention::Batch batch_of(const CoreSpec& spec, const AttentionOperands& operands) {
  using device::attention::kNoLimit;
  if (spec.listed) {
    const Dims& lists = operands.page_table.shape;
    return {.key_lengths = static_cast<const uint32_t*>(operands.key_lengths.data),
            .size = static_cast<int>(lists[0]),
            .tokens = static_cast<uint32_t>(lists[0]),
            .key_rows = static_cast<uint32_t>(lists[1]),
            .most_tokens = 1,
            .most_keys = static_cast<uint32_t>(lists[1]),
            .behind = kNoLimit,
            .ahead = kNoLimit};
  }
  const int64_t size = spec.page_size > 0             ? operands.page_table.shape[0]
                       : operands.key_starts.is_set() ? operands.key_starts.shape[0] - 1
                                                      : 1;
  const int64_t tokens = operands.query.shape[0];
  const int64_t longest = operands.query_starts.is_set()
                              ? std::min(tokens, operands.max_query_length.value_or(tokens))
                              : tokens / std::max<int64_t>(size, 1);
  const int64_t room = spec.page_size > 0
                           ? std::min(operands.page_table.shape[1], kMostContext) * spec.page_size
                           : spec.max_context;
  const int reach = spec.window > 0 ? std::min<int64_t>(spec.window - 1, kNoLimit) : kNoLimit;
  return {.query_starts = static_cast<const uint32_t*>(operands.query_starts.data),
          .key_starts = static_cast<const uint32_t*>(operands.key_starts.data),
          .key_lengths = static_cast<const uint32_t*>(operands.key_lengths.data),
          .size = static_cast<int>(size),
          .tokens = static_cast<uint32_t>(tokens),
          .key_rows = static_cast<uint32_t>(operands.key.shape[0]),
          .most_tokens = static_cast<uint32_t>(longest),
          .most_keys = static_cast<uint32_t>(std::min(spec.max_context, room)),
          .behind = reach,
          .ahead = spec.causal ? 0 : reach};
}

double logit_scale(const AttentionSpec& spec, const AttentionOperands& operands) {
  return (operands.scale ? *operands.scale : 1 / std::sqrt(spec.head_dim)) * operands.key_scale *
         operands.query_scale;
}

}  // namespace sluice::attention
