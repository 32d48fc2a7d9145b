#include "ops/attention/batch.hpp"
#include "ops/cache/writer.hpp"
#include "plan/plan.hpp"

namespace sluice {

template <>
struct Op<CacheWriteSpec> : OpOf<CacheWritePlan> {
  static constexpr const char* kName = "CacheWritePlan";

  static void check(const Spec& spec) { CacheWriter::check(spec); }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"cache", spec.cache.value_or(spec.dtype)},
            {"query_heads", spec.query_heads},
            {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim},
            {"value_dim", attention::value_dim(spec)},
            {"rotary_dim", spec.rotary_dim.value_or(spec.head_dim)},
            {"query_norm_dim", spec.head_dim * (spec.norms_span_heads ? spec.query_heads : 1)},
            {"key_norm_dim", spec.head_dim * (spec.norms_span_heads ? spec.kv_heads : 1)},
            {"tokens", size_up_to(kMaxExtent - 1)},
            {"positions", AtMost{INT32_MAX}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("key", o.key, "dtype[tokens, kv_heads, head_dim]", "").aligned(),
        reads("value", o.value, "dtype[tokens, kv_heads, value_dim]", "It may be the key.")
            .aligned(),
        reads("query", o.query, "dtype[tokens, query_heads, head_dim] with query_heads",
              "Without query_output, it is changed in place.")
            .aligned()
            .written_without(o.query_output),
        writes("query_output", o.query_output,
               "dtype[tokens, query_heads, head_dim] with query_heads | none", "")
            .aligned()
            .may_be("query"),
        writes("key_cache", o.key_cache,
               "cache[slots, kv_heads, head_dim] | cache[pages, page_size, kv_heads, head_dim]",
               "Under 2^31 slots.")
            .aligned_heads(),
        writes("value_cache", o.value_cache,
               "cache[slots, kv_heads, value_dim] | cache[pages, page_size, kv_heads, value_dim]",
               "Of key_cache's rank.")
            .aligned_heads(),
        reads("slots", o.slots, "index[tokens]",
              "page * page_size + place in the page. -1 stores nothing.")
            .reads_i64(),
        reads("cos_sin", o.cos_sin, "f32 or dtype[positions, rotary_dim] with rotary_dim",
              "RoPE's table: a row's cosines, then its sines."),
        reads("positions", o.positions, "index[tokens] with rotary_dim", "Rows of cos_sin.")
            .reads_i64(),
        reads("query_norm", o.query_norm, "f32 or dtype[query_norm_dim] with query_heads | none",
              "The weight of an RMS norm before RoPE: of head_dim values, or with norms_span_heads "
              "of query_heads * head_dim."),
        reads("key_norm", o.key_norm, "f32 or dtype[key_norm_dim] | none", "The same for keys."),
        scalar("epsilon", o.epsilon, "Of those norms, and that of the values.", kFromZero),
        scalar("key_scale", o.key_scale,
               "Divides the keys that are stored, and e4m3 saturates. Left out, it is 1, and a "
               "key that saturates is a fault.",
               kScaleRange),
        scalar("value_scale", o.value_scale, "The same for values.", kScaleRange)};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    require(o.value_cache.rank() == o.key_cache.rank(),
            "value_cache: expected the rank of key_cache, ", o.key_cache, ", got ", o.value_cache);
    require(slot_count(o.key_cache) < int64_t{1} << 31,
            "key_cache: expected under 2^31 slots, got ", o.key_cache);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    CacheWriter::reference(spec, o, faults);
  }

  Op(const Spec& spec, KernelList& kernels) : writer(spec, kernels) {}
  void launch(const Spec& /*spec*/, const Operands& o, Launches& launches) const {
    writer.launch(o, launches);
  }

  CacheWriter writer;
};

template class Plan<CacheWriteSpec, CacheWriteOperands>;

}  // namespace sluice
