#include "ops/attention/core_op.hpp"
#include "ops/attention/latent_cache.hpp"
#include "ops/attention/latent_decode.hpp"

namespace sluice {

attention::CoreSpec attention::core_spec(const LatentAttentionSpec& spec) {
  return {{.query_heads = spec.heads,
           .kv_heads = 1,
           .head_dim = spec.latent_dim + spec.rotary_dim,
           .max_tokens = spec.max_tokens,
           .max_batch = spec.max_batch,
           .max_context = spec.max_context,
           .page_size = spec.page_size,
           .dtype = spec.dtype,
           .cache = spec.cache,
           .causal = spec.causal,
           .portable = spec.portable,
           .value_dim = spec.latent_dim,
           .tree = spec.tree,
           .batch_invariant = spec.batch_invariant},
          true,
          spec.sparse};
}

AttentionOperands attention::core_operands(const LatentAttentionOperands& o) {
  TensorView one_head = o.cache;
  one_head.shape = {o.cache.shape[0], o.cache.shape[1], 1, o.cache.shape[2]};
  one_head.strides = {o.cache.strides[0], o.cache.strides[1], 0, 1};
  const bool is_sparse = o.slots.is_set();
  return {.query = o.query,
          .key = one_head,
          .value = one_head,
          .output = o.output,
          .lse = o.lse,
          .query_starts = o.query_starts,
          .page_table = is_sparse ? o.slots : o.page_table,
          .key_lengths = is_sparse ? o.list_lengths : o.key_lengths,
          .sinks = o.sinks,
          .scale = o.scale,
          .key_scale = o.cache_scale,
          .value_scale = o.cache_scale,
          .max_query_length = o.max_query_length,
          .draft_parents = o.draft_parents};
}

template <>
struct Op<LatentAttentionSpec> : attention::CoreOp<LatentAttentionPlan> {
  static constexpr const char* kName = "LatentAttentionPlan";
  static std::string name(const Spec& spec) {
    return concat(kName, " (max_context ", spec.max_context, ")");
  }

  static void check(const Spec& spec) {
    require_range("heads", spec.heads, 1, 1024);
    attention::LatentCache(spec).check();
    attention::require_max_tokens(spec.max_tokens, spec.heads);
    require_range("max_batch", spec.max_batch, 1, 1 << 16);
    // The kernels count all tiles of keys in 32 bits.
    require_range("max_context", spec.max_context, 1,
                  std::min(attention::kMostContext, (int64_t{1} << 35) / spec.max_tokens));
    attention::require_page_size(spec.page_size);
    require(!spec.tree || (spec.causal && !spec.sparse),
            "tree: expected false unless causal and not sparse, got true");
  }
  static Symbols symbols(const Spec& spec) {
    return attention::LatentCache(spec).symbols({{"heads", spec.heads},
                                                 {"page_size", spec.page_size},
                                                 {"sparse", spec.sparse},
                                                 {"tree", spec.tree},
                                                 {"drafts", AtMost{device::attention::kMostDrafts}},
                                                 {"tokens", size_up_to(spec.max_tokens)},
                                                 {"sequences", AtMost{spec.max_batch}},
                                                 {"listed", AtMost{spec.max_context}},
                                                 {"pages", AtMost{kMaxExtent - 1}}});
  }
  static OperandTable table(const Operands& o) {
    return {reads("query", o.query, "dtype[tokens, heads, both_dims]",
                  "Each head's absorbed part, of latent_dim, then its rotary part.")
                .aligned(),
            reads("cache", o.cache, "cache[pages, page_size, cache_width]",
                  "A token is latent_dim + rotary_dim wide, or in u8 528 + 2 * rotary_dim.")
                .aligned_heads(),
            writes("output", o.output, "dtype[tokens, heads, latent_dim]",
                   "Rows that belong to no sequence are left as they are.")
                .aligned(),
            writes("lse", o.lse, "f32[tokens, heads] | none",
                   "The natural log of each softmax's denominator."),
            reads("page_table", o.page_table, "index[sequences, most_pages] without sparse",
                  "Each sequence's pages, in order."),
            reads("key_lengths", o.key_lengths, "index[sequences] without sparse",
                  "Each sequence's keys, the new ones included."),
            reads("query_starts", o.query_starts, "index[sequences + 1] without sparse | none",
                  "Left out, the sequences have equal shares of the tokens."),
            reads("slots", o.slots, "index[tokens, listed] with sparse",
                  "Each token's keys, as page * page_size + place. -1, anywhere, is padding."),
            reads("list_lengths", o.list_lengths, "index[tokens] with sparse | none",
                  "Only so many of a token's slots are read. Left out, all are."),
            reads("sinks", o.sinks, "f32 or dtype[heads] | none",
                  "One more logit in each softmax, with no value."),
            scalar("scale", o.scale,
                   "Multiplies the logits. It must be given, as it follows from the size of a head "
                   "before absorption.",
                   kScaleRange),
            scalar("cache_scale", o.cache_scale, "Multiplies a cache of e4m3.", kScaleRange),
            scalar("max_query_length", o.max_query_length,
                   "A promise about query_starts, which saves reading queries.", kFromOne),
            attention::draft_parents_row(o.draft_parents)};
  }
  static void check(const Spec& spec, const Operands& o) {
    require(o.scale.has_value(),
            "scale: expected the model's, such as 1 / sqrt(192) for DeepSeek's heads, got none");
    attention::LatentCache(spec).require_scale(o.cache_scale);
    if (spec.sparse) return attention::require_slots("cache", o.cache.shape[0], spec.page_size);
    attention::require_equal_shares("query", o.query, o.page_table.shape[0], o.query_starts,
                                    o.max_query_length);
  }

  Op(const Spec& spec, KernelList& kernels)
      : CoreOp(spec, kernels), decode(attention::LatentDecode::if_possible(core.spec, kernels)) {}
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t longest) const {
    std::string general = core.describe(longest);
    if (!decode || longest != 1) return general;
    return concat("MLA in clusters, for one sequence up to ", decode->most_keys(1),
                  " keys (otherwise ", general, ")");
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    const AttentionOperands operands = attention::core_operands(o);
    if (decode && decode->takes(operands)) return decode->launch(operands, launches);
    core.launch(operands, launches);
  }

  std::optional<attention::LatentDecode> decode;
};

template class Plan<LatentAttentionSpec, LatentAttentionOperands>;

}  // namespace sluice
