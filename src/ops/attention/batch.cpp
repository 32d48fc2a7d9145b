#include "ops/attention/batch.hpp"

#include <cmath>

#include "core/fail.hpp"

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

device::attention::Batch batch_of(const AttentionSpec& spec, const AttentionOperands& operands) {
  using device::attention::kNoLimit;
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
  return (operands.scale ? *operands.scale : 1 / std::sqrt(spec.head_dim)) * operands.key_scale;
}

}  // namespace sluice::attention
