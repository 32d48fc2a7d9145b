#include "ops/attention/core_op.hpp"

namespace sluice {

attention::CoreSpec attention::core_spec(const SparseAttentionSpec& spec) {
  return {{.query_heads = spec.query_heads,
           .kv_heads = spec.kv_heads,
           .head_dim = spec.head_dim,
           .max_tokens = spec.max_tokens,
           .max_batch = spec.max_tokens,
           .max_context = spec.max_context,
           .dtype = spec.dtype,
           .cache = spec.cache,
           .soft_cap = spec.soft_cap,
           .portable = spec.portable,
           .value_dim = spec.value_dim,
           .batch_invariant = spec.batch_invariant},
          false,
          true};
}

AttentionOperands attention::core_operands(const SparseAttentionOperands& o) {
  return {.query = o.query,
          .key = o.key,
          .value = o.value,
          .output = o.output,
          .lse = o.lse,
          .page_table = o.slots,
          .key_lengths = o.list_lengths,
          .sinks = o.sinks,
          .scale = o.scale,
          .key_scale = o.key_scale,
          .value_scale = o.value_scale};
}

template <>
struct Op<SparseAttentionSpec> : attention::CoreOp<SparseAttentionPlan> {
  using CoreOp::CoreOp;
  static constexpr const char* kName = "SparseAttentionPlan";

  static void check(const Spec& spec) {
    attention::require_heads(spec.query_heads, spec.kv_heads);
    attention::require_head_dim("head_dim", spec.head_dim);
    attention::require_head_dim("value_dim", attention::value_dim(spec));
    attention::require_max_tokens(spec.max_tokens, spec.query_heads);
    require_range("max_context", spec.max_context, 1,
                  std::min(attention::kMostContext, (int64_t{1} << 34) / spec.max_tokens));
    attention::require_types(spec.dtype, spec.cache);
    attention::require_soft_cap(spec.soft_cap);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"cache", spec.cache.value_or(spec.dtype)},
            {"query_heads", spec.query_heads},
            {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim},
            {"value_dim", attention::value_dim(spec)},
            {"tokens", size_up_to(spec.max_tokens)},
            {"listed", AtMost{spec.max_context}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("query", o.query, "dtype[tokens, query_heads, head_dim]", "").aligned(),
        reads(
            "key", o.key,
            "cache[keys, kv_heads, head_dim] | cache[pages, page_size, kv_heads, head_dim]",
            "The page size is a power of two or a multiple of 16, and there are under 2^31 slots.")
            .aligned_heads(),
        reads("value", o.value,
              "cache[keys, kv_heads, value_dim] | cache[pages, page_size, kv_heads, value_dim]",
              "Of key's rank.")
            .aligned_heads(),
        writes("output", o.output, "dtype[tokens, query_heads, value_dim]", "").aligned(),
        writes("lse", o.lse, "f32[tokens, query_heads] | none",
               "The natural log of each softmax's denominator."),
        reads("slots", o.slots, "index[tokens, listed]",
              "Each token's keys, as page * page_size + place. -1, anywhere, is padding."),
        reads("list_lengths", o.list_lengths, "index[tokens] | none",
              "Only so many of a token's slots are read. Left out, all are."),
        reads("sinks", o.sinks, "f32 or dtype[query_heads] | none",
              "One more logit in each softmax, with no value."),
        scalar("scale", o.scale, "Multiplies the logits. By default 1 / sqrt(head_dim).",
               kScaleRange),
        scalar("key_scale", o.key_scale, "Multiplies the stored keys.", kScaleRange),
        scalar("value_scale", o.value_scale, "Multiplies the stored values.", kScaleRange)};
  }
  static void check(const Spec& spec, const Operands& o) {
    require(o.value.rank() == o.key.rank(), "value: expected the rank of key, ", o.key, ", got ",
            o.value);
    const int64_t page_size = o.key.rank() == 4 ? o.key.shape[1] : 1;
    require(
        attention::is_page_size(page_size),
        "key: expected a page size that is a power of two or a multiple of 16, up to 2^27, got ",
        o.key);
    attention::require_slots("key", o.key.shape[0], page_size);
    attention::require_near_heads(spec.kv_heads, o.key, o.value);
  }
};

template class Plan<SparseAttentionSpec, SparseAttentionOperands>;

}  // namespace sluice
