#include "plan/plan.hpp"

#include <bit>

#include "ops/attention/batch.hpp"
#include "ops/attention/launcher.hpp"
#include "ops/attention/reference.hpp"
#include "runtime/vectors.hpp"

namespace sluice {

template <>
struct Op<AttentionSpec> : OpOf<AttentionPlan> {
  static constexpr const char* kName = "AttentionPlan";
  static std::string name(const Spec& spec) {
    return concat(kName, " (max_context ", spec.max_context, ")");
  }

  static void check(const Spec& spec) {
    using attention::kMostContext;
    require_range("kv_heads", spec.kv_heads, 1, 1024);
    require_range("query_heads", spec.query_heads, 1, 1024);
    require(spec.query_heads % spec.kv_heads == 0, "query_heads: expected a multiple of the ",
            spec.kv_heads, " kv_heads, got ", spec.query_heads);
    require(std::ranges::count(std::array{32, 64, 80, 96, 128, 256, 512}, spec.head_dim) > 0,
            "head_dim: expected 32, 64, 80, 96, 128, 256 or 512, got ", spec.head_dim);
    require_range("max_tokens", spec.max_tokens, 1,
                  std::min(int64_t{1} << 24, (1 << 30) / spec.query_heads));
    require_range("max_batch", spec.max_batch, 1, 1 << 16);
    require_range("max_context", spec.max_context, 1,
                  std::min(kMostContext, (int64_t{1} << 34) / spec.max_batch));
    require(spec.page_size == 0 || (spec.page_size > 0 && spec.page_size <= kMostContext &&
                                    std::has_single_bit<uint64_t>(spec.page_size)),
            "page_size: expected 0 or a power of two up to 2^27, got ", spec.page_size);
    attention::require_types(spec.dtype, spec.cache);
    require(spec.window >= 0, "window: expected 0 or more, got ", spec.window);
    require(spec.soft_cap == 0 ||
                (spec.soft_cap >= kScaleRange.least && spec.soft_cap <= kScaleRange.most),
            "soft_cap: expected ", kScaleRange.text, ", got ", spec.soft_cap);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"cache", spec.cache.value_or(spec.dtype)},
            {"query_heads", spec.query_heads},
            {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim},
            {"page_size", spec.page_size},
            {"tokens", size_up_to(spec.max_tokens)},
            {"sequences", AtMost{spec.max_batch}},
            {"keys", AtMost{kMaxExtent - 1}},
            {"pages", AtMost{kMaxExtent - 1}}};
  }
  static OperandTable table(const Operands& o) {
    constexpr const char* kQueries = "dtype[tokens, query_heads, head_dim]";
    constexpr const char* kCache =
        "cache[keys, kv_heads, head_dim] without page_size | "
        "cache[pages, page_size, kv_heads, head_dim] with page_size";
    return {reads("query", o.query, kQueries, "").aligned(),
            reads("key", o.key, kCache, "").aligned(),
            reads("value", o.value, kCache, "").aligned(),
            writes("output", o.output, kQueries,
                   "Rows that belong to no sequence are left as they are.")
                .aligned(),
            writes("lse", o.lse, "f32[tokens, query_heads] | none",
                   "The natural log of each softmax's denominator."),
            reads("page_table", o.page_table, "index[sequences, most_pages] with page_size",
                  "Each sequence's pages, in order."),
            reads("key_lengths", o.key_lengths, "index[sequences] with page_size",
                  "Each sequence's keys, the new ones included."),
            reads("key_starts", o.key_starts, "index[sequences + 1] without page_size | none",
                  "Left out, the keys are one sequence."),
            reads("query_starts", o.query_starts, "index[sequences + 1] | none",
                  "Left out, the sequences have equal shares of the tokens."),
            reads("sinks", o.sinks, "f32 or dtype[query_heads] | none",
                  "One more logit in each softmax, with no value."),
            scalar("scale", o.scale, "Multiplies the logits. By default 1 / sqrt(head_dim).",
                   kScaleRange),
            scalar("key_scale", o.key_scale, "Multiplies the stored keys.", kScaleRange),
            scalar("value_scale", o.value_scale, "Multiplies the stored values.", kScaleRange),
            scalar("max_query_length", o.max_query_length,
                   "A promise about query_starts. With 1, only the decode kernel is launched.",
                   kFromOne)};
  }
  static void check(const Spec& spec, const Operands& o) {
    for (const auto& [name, view] : {std::pair{"key", &o.key}, {"value", &o.value}}) {
      require(view->shape[0] == 0 || spec.kv_heads * pitch_of(*view, view->rank() - 2) < int64_t{1}
                                                                                             << 34,
              name, ": expected a token's heads to lie within 2^34 bytes, got strides ",
              view->strides);
    }
    const int64_t tokens = o.query.shape[0];
    if (spec.page_size == 0 && !o.key_starts.is_set()) {
      require(!o.query_starts.is_set(), "key_starts: expected i32, u32 or i64",
              o.query_starts.shape, " beside query_starts, got none");
      require(o.key.shape[0] <= spec.max_context, "key: expected at most ", spec.max_context,
              " keys, got ", o.key);
      require(o.key.shape[0] >= tokens || !spec.causal,
              "key: expected at least as many keys as the ", tokens, " queries, got ", o.key);
    }
    if (o.query_starts.is_set()) return;
    const int64_t batch = attention::batch_of(spec, o).size;
    require(batch > 0 ? tokens % batch == 0 : tokens == 0, "query: expected a multiple of the ",
            batch, " sequences, or query_starts, got ", o.query);
    const int64_t longest = o.max_query_length.value_or(tokens);
    require(batch == 0 || tokens / batch <= longest, "query: expected at most max_query_length, ",
            longest, ", for each of ", batch, " sequences, got ", o.query);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    attention::reference(spec, o, faults);
  }

  Op(const Spec& spec, KernelList& kernels) : launcher(spec, kernels) {}
  static int64_t size(const Spec& spec, const Operands& o) {
    return attention::batch_of(spec, o).most_tokens;
  }
  void workspace(const Spec& /*spec*/, Carver& carver, int64_t longest) const {
    launcher.workspace(carver, longest);
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t tokens) const {
    return launcher.describe(tokens);
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    launcher.launch(launches, o);
  }

  attention::Launcher launcher;
};

template class Plan<AttentionSpec, AttentionOperands>;

}  // namespace sluice
