#include "plan/plan.hpp"

#include "ops/attention/append.hpp"
#include "ops/attention/core_op.hpp"
#include "runtime/vectors.hpp"

namespace sluice {

template <>
struct Op<AttentionSpec> : attention::CoreOp<AttentionPlan> {
  static constexpr const char* kName = "AttentionPlan";
  static std::string name(const Spec& spec) {
    return concat(kName, " (max_context ", spec.max_context, ")");
  }

  static void check(const Spec& spec) {
    using attention::kMostContext;
    attention::require_heads(spec.query_heads, spec.kv_heads);
    attention::require_head_dim("head_dim", spec.head_dim);
    attention::require_head_dim("value_dim", attention::value_dim(spec));
    attention::require_max_tokens(spec.max_tokens, spec.query_heads);
    require_range("max_batch", spec.max_batch, 1, 1 << 16);
    require_range("max_context", spec.max_context, 1,
                  std::min(kMostContext, (int64_t{1} << 34) / spec.max_batch));
    if (spec.page_size != 0) attention::require_page_size(spec.page_size, "0 or ");
    attention::require_types(spec.dtype, spec.cache);
    const DType query = spec.query.value_or(spec.dtype);
    require(query == spec.dtype || (query == DType::E4M3 && spec.cache == query),
            "query: expected ", spec.dtype, ", or e4m3 beside a cache of e4m3, got ", query);
    require(query == spec.dtype || spec.head_dim % 16 == 0,
            "head_dim: expected a multiple of 16 with e4m3 queries, got ", spec.head_dim);
    require(spec.window >= 0, "window: expected 0 or more, got ", spec.window);
    attention::require_soft_cap(spec.soft_cap);
    require_range("chunk", spec.chunk, 0, kMostContext);
    require(spec.chunk == 0 || spec.causal, "chunk: expected 0 unless causal, got ", spec.chunk);
    require(spec.gate <= OutputGate::Softplus, "gate: expected an OutputGate, got the value ",
            static_cast<int>(spec.gate));
    require(spec.gate != OutputGate::None || !spec.gate_per_head,
            "gate: expected Sigmoid or Softplus beside gate_per_head, got None");
    require(!spec.tree || spec.causal, "tree: expected false unless causal, got true");
    if (spec.append) attention::Appender::check(spec);
  }
  static Symbols symbols(const Spec& spec) {
    const Append append = spec.append.value_or(Append{.rotary_dim = 0});
    return {{"dtype", spec.dtype},
            {"query", spec.query.value_or(spec.dtype)},
            {"cache", spec.cache.value_or(spec.dtype)},
            {"query_heads", spec.query_heads},
            {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim},
            {"value_dim", attention::value_dim(spec)},
            {"page_size", spec.page_size},
            {"gate_per_head", spec.gate_per_head},
            {"an elementwise gate", attention::gates_each_output(spec)},
            {"tree", spec.tree},
            {"append", spec.append.has_value()},
            {"rotary_dim", append.rotary_dim.value_or(spec.head_dim)},
            {"query_norm_dim", spec.head_dim * (append.norms_span_heads ? spec.query_heads : 1)},
            {"key_norm_dim", spec.head_dim * (append.norms_span_heads ? spec.kv_heads : 1)},
            {"positions", AtMost{INT32_MAX}},
            {"drafts", AtMost{device::attention::kMostDrafts}},
            {"tokens", size_up_to(spec.max_tokens)},
            {"sequences", AtMost{spec.max_batch}},
            {"keys", AtMost{kMaxExtent - 1}},
            {"pages", AtMost{kMaxExtent - 1}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("query", o.query, "query[tokens, query_heads, head_dim]", "").aligned(),
        reads("key", o.key,
              "cache[keys, kv_heads, head_dim] without page_size | "
              "cache[pages, page_size, kv_heads, head_dim] with page_size",
              "With append, it is written too.")
            .aligned_heads()
            .written_with(o.new_key),
        reads("value", o.value,
              "cache[keys, kv_heads, value_dim] without page_size | "
              "cache[pages, page_size, kv_heads, value_dim] with page_size",
              "The same.")
            .aligned_heads()
            .written_with(o.new_key),
        writes("output", o.output, "dtype[tokens, query_heads, value_dim]",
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
        scalar("key_scale", o.key_scale,
               "Multiplies the stored keys. New keys are divided by it. If it is 1, one that "
               "saturates e4m3 is a fault.",
               kScaleRange),
        scalar("value_scale", o.value_scale, "The same for values.", kScaleRange),
        scalar("max_query_length", o.max_query_length,
               "A promise about query_starts. With 1, only the decode kernel is launched.",
               kFromOne),
        reads("gate", o.gate,
              "f32 or dtype[tokens, query_heads] with gate_per_head | "
              "dtype[tokens, query_heads, value_dim] with an elementwise gate",
              "Its sigmoid or softplus multiplies the output. With three axes, its heads start "
              "on 16-byte boundaries."),
        attention::draft_parents_row(o.draft_parents),
        scalar("query_scale", o.query_scale, "Multiplies the stored queries.", kScaleRange),
        reads("new_key", o.new_key, "dtype[tokens, kv_heads, head_dim] with append",
              "This and the rest are as in a CacheWritePlan.")
            .aligned(),
        reads("new_value", o.new_value, "dtype[tokens, kv_heads, value_dim] with append", "")
            .aligned(),
        reads("slots", o.slots, "index[tokens] with append", "").reads_i64(),
        reads("cos_sin", o.cos_sin, "f32 or dtype[positions, rotary_dim] with rotary_dim", ""),
        reads("positions", o.positions, "index[tokens] with rotary_dim", "").reads_i64(),
        reads("query_norm", o.query_norm, "f32 or dtype[query_norm_dim] with append | none", ""),
        reads("key_norm", o.key_norm, "f32 or dtype[key_norm_dim] with append | none", ""),
        scalar("epsilon", o.epsilon, "", kFromZero)};
  }
  static void check(const Spec& spec, const Operands& o) {
    attention::require_near_heads(spec.kv_heads, o.key, o.value);
    if (spec.append) attention::require_slots("key", o.key.shape[0], spec.page_size);
    const int64_t tokens = o.query.shape[0];
    if (attention::gates_each_output(spec) && tokens > 0) {
      const auto starts =
          reinterpret_cast<int64_t>(o.gate.data) | pitch_of(o.gate, 0) | pitch_of(o.gate, 1);
      require(starts % kInputAlignment == 0, "gate: expected heads on 16-byte boundaries, got ",
              o.gate.data, " with strides ", o.gate.strides);
    }
    if (spec.page_size == 0 && !o.key_starts.is_set()) {
      require(!o.query_starts.is_set(), "key_starts: expected i32, u32 or i64",
              o.query_starts.shape, " beside query_starts, got none");
      require(!spec.tree || o.draft_parents.shape[0] == 1,
              "draft_parents: expected one row without key_starts, got ", o.draft_parents);
      require(o.key.shape[0] <= spec.max_context, "key: expected at most ", spec.max_context,
              " keys, got ", o.key);
      require(o.key.shape[0] >= tokens || !spec.causal,
              "key: expected at least as many keys as the ", tokens, " queries, got ", o.key);
    }
    attention::require_equal_shares("query", o.query, attention::batch_of(spec, o).size,
                                    o.query_starts, o.max_query_length);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    CoreOp::reference(spec, spec.append ? attention::Appender::reference(spec, o, faults) : o,
                      faults);
  }

  Op(const Spec& spec, KernelList& kernels) : CoreOp(spec, kernels) {
    if (spec.append) appender.emplace(spec, kernels);
  }

  /// The most queries in a sequence, or more if that would leave out rows that are appended.
  static int64_t size(const Spec& spec, const Operands& o) {
    return std::max<int64_t>(attention::batch_of(spec, o).most_tokens,
                             spec.append ? ceil_div(o.query.shape[0], spec.max_batch) : 0);
  }
  auto workspace(const Spec& spec, Carver& carver, int64_t size) const {
    if (appender)
      (void)appender->workspace(carver, std::min(size * spec.max_batch, spec.max_tokens));
    return core.workspace(carver, size);
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t longest) const {
    return appender ? appender->describe(longest, core.describe(longest)) : core.describe(longest);
  }
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    appender ? appender->launch(core, o, launches) : core.launch(o, launches);
  }

  std::optional<attention::Appender> appender;
};

template class Plan<AttentionSpec, AttentionOperands>;

}  // namespace sluice
