#include "ops/attention/checks.hpp"

#include <bit>
#include <cmath>

#include "core/sizes.hpp"
#include "ops/attention/heads.hpp"
#include "runtime/operands.hpp"

namespace sluice::attention {
namespace {

constexpr std::pair kIndexTypes{DType::I32, DType::U32};
constexpr int64_t kMostContext = 1 << 27;

int64_t batch_size(const AttentionSpec& spec, const AttentionOperands& operands) {
  if (spec.page_size > 0) return operands.page_table.shape[0];
  return operands.key_starts.is_set() ? operands.key_starts.shape[0] - 1 : 1;
}

void check_cache(const AttentionSpec& spec, Device device, const AttentionOperands& operands) {
  const Dims rest = spec.page_size > 0 ? Dims{spec.page_size, spec.kv_heads, spec.head_dim}
                                       : Dims{spec.kv_heads, spec.head_dim};
  for (const auto& [name, view] : {std::pair{"key", &operands.key}, {"value", &operands.value}}) {
    require_heads(name, *view, spec.cache.value_or(spec.dtype), rest, device);
    require(
        view->size() == 0 || spec.kv_heads * pitch_of(*view, view->rank() - 2) < int64_t{1} << 34,
        name, ": expected a token's heads to lie within 2^34 bytes, got strides ", view->strides);
  }
  require(operands.value.shape == operands.key.shape, "value: expected the shape of key, ",
          operands.key.shape, ", got ", operands.value);
}

void check_page_table(Device device, const AttentionOperands& operands) {
  const TensorView& table = operands.page_table;
  require(!operands.key_starts.is_set(), "key_starts: expected none with paged keys, got ",
          operands.key_starts);
  require(table.is_set(), "page_table: expected i32[batch, most pages], got none");
  require(table.rank() == 2, "page_table: expected i32[batch, most pages], got ", table);
  require_tensor("page_table", table, kIndexTypes, table.shape, device);
  require_tensor("key_lengths", operands.key_lengths, kIndexTypes, {table.shape[0]}, device);
}

void check_unpaged(const AttentionSpec& spec, Device device, const AttentionOperands& operands) {
  require(!operands.page_table.is_set() && !operands.key_lengths.is_set(),
          operands.page_table.is_set() ? "page_table" : "key_lengths",
          ": expected none, as the spec has no page_size");
  const TensorView& starts = operands.key_starts;
  if (starts.is_set()) {
    require(starts.rank() == 1 && starts.shape[0] >= 1, "key_starts: expected i32[batch + 1], got ",
            starts);
    require_tensor("key_starts", starts, kIndexTypes, starts.shape, device);
    return;
  }
  require(!operands.query_starts.is_set(),
          "key_starts: expected i32[batch + 1] beside query_starts, got none");
  const int64_t keys = operands.key.shape[0];
  require(keys <= spec.max_context, "key: expected at most ", spec.max_context, " keys, got ",
          operands.key);
  require(keys >= operands.query.shape[0] || !spec.causal,
          "key: expected at least as many keys as ", "the ", operands.query.shape[0],
          " queries, got ", operands.key);
}

void check_batch(const AttentionSpec& spec, Device device, const AttentionOperands& operands) {
  const int64_t batch = batch_size(spec, operands);
  const int64_t tokens = operands.query.shape[0];
  require(batch <= spec.max_batch, spec.page_size > 0 ? "page_table" : "key_starts",
          ": expected at most ", spec.max_batch, " sequences, got ", batch);
  const int64_t longest = operands.max_query_length.value_or(spec.max_tokens);
  require(longest >= 1, "max_query_length: expected at least 1, got ", longest);
  if (operands.query_starts.is_set()) {
    require_tensor("query_starts", operands.query_starts, kIndexTypes, {batch + 1}, device);
    return;
  }
  require(batch > 0 ? tokens % batch == 0 : tokens == 0, "query: expected a multiple of the ",
          batch, " sequences, or query_starts, got ", operands.query);
  require(batch == 0 || tokens / batch <= longest, "query: expected at most max_query_length, ",
          longest, ", for each of ", batch, " sequences, got ", operands.query);
}

}  // namespace

void validate(const AttentionSpec& spec) {
  require_range("kv_heads", spec.kv_heads, 1, 1024);
  require_range("query_heads", spec.query_heads, 1, 1024);
  require(spec.query_heads % spec.kv_heads == 0, "query_heads: expected a multiple of the ",
          spec.kv_heads, " kv_heads, got ", spec.query_heads);
  require(
      std::ranges::count(Dims{32, 64, 80, 96, 128, 256}, spec.head_dim) > 0 || spec.head_dim == 512,
      "head_dim: expected 32, 64, 80, 96, 128, 256 or 512, got ", spec.head_dim);
  require_range("max_tokens", spec.max_tokens, 1,
                std::min(int64_t{1} << 24, (1 << 30) / spec.query_heads));
  require_range("max_batch", spec.max_batch, 1, 1 << 16);
  require_range("max_context", spec.max_context, 1,
                std::min(kMostContext, (int64_t{1} << 34) / spec.max_batch));
  require(spec.page_size == 0 ||
              (spec.page_size <= kMostContext &&
               std::has_single_bit(static_cast<uint64_t>(spec.page_size)) && spec.page_size > 0),
          "page_size: expected 0 or a power of two up to 2^27, got ", spec.page_size);
  require_attention_types(spec.dtype, spec.cache);
  require(spec.window >= 0, "window: expected 0 or more, got ", spec.window);
  if (spec.soft_cap != 0) require_scale("soft_cap", spec.soft_cap);
}

void validate(const AttentionSpec& spec, Device device, const AttentionOperands& operands) {
  const TensorView& query = operands.query;
  require_heads("query", query, spec.dtype, {spec.query_heads, spec.head_dim}, device);
  require(query.shape[0] <= spec.max_tokens, "query: expected at most ", spec.max_tokens,
          " tokens, got ", query);
  check_cache(spec, device, operands);
  spec.page_size > 0 ? check_page_table(device, operands) : check_unpaged(spec, device, operands);
  check_batch(spec, device, operands);
  if (operands.sinks.is_set()) {
    require_tensor("sinks", operands.sinks, {DType::F32, spec.dtype}, {spec.query_heads}, device);
  }
  require_scale("scale", operands.scale.value_or(1));
  require_scale("key_scale", operands.key_scale);
  require_scale("value_scale", operands.value_scale);

  const TensorView& output = operands.output;
  require_heads("output", output, spec.dtype, {spec.query_heads, spec.head_dim}, device);
  require(output.shape == query.shape, "output: expected the shape of query, ", query.shape,
          ", got ", output);
  require_output("output", output);
  for_each_input(operands, [&](const char* name, const TensorView& input) {
    require_disjoint("output", output, name, input);
  });
  if (!operands.lse.is_set()) return;
  require_tensor("lse", operands.lse, DType::F32, {query.shape[0], spec.query_heads}, device);
  require_writable("lse", operands.lse);
  require_disjoint("lse", operands.lse, "output", output);
  for_each_input(operands, [&](const char* name, const TensorView& input) {
    require_disjoint("lse", operands.lse, name, input);
  });
}

device::attention::Batch batch_of(const AttentionSpec& spec, const AttentionOperands& operands) {
  using device::attention::kNoLimit;
  const int64_t size = batch_size(spec, operands);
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
