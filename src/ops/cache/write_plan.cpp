#include <cmath>

#include "formats/host_matrix.hpp"
#include "ops/attention/batch.hpp"
#include "ops/cache/pools.hpp"
#include "ops/cache/writing.hpp"
#include "plan/plan.hpp"
#include "runtime/vectors.hpp"
#include "sluice/ops/cache.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {
namespace {

using cache::Values;

device::cache::Pairing pairing_of(const CacheWriteSpec& spec) {
  return {static_cast<int>(spec.head_dim),
          static_cast<int>(spec.rotary_dim.value_or(spec.head_dim)), spec.interleaved,
          static_cast<int>(attention::value_dim(spec))};
}

/// A token's queries or keys.
std::vector<Values> normalized_heads(const CacheWriteSpec& spec, const device::cache::Part& part,
                                     int64_t token, int64_t count, const TensorView& norm,
                                     double epsilon) {
  Values row(count * spec.head_dim);
  const auto head = [&](int64_t index) {
    return std::span(row).subspan(index * spec.head_dim, spec.head_dim);
  };
  for (int64_t index = 0; index < count; ++index) {
    decode(spec.dtype, part.input.at(0, token, index), head(index));
    if (!spec.norms_span_heads) cache::normalize(head(index), norm, epsilon);
  }
  if (spec.norms_span_heads) cache::normalize(row, norm, epsilon);
  std::vector<Values> heads(count);
  for (int64_t index = 0; index < count; ++index)
    heads[index].assign(head(index).begin(), head(index).end());
  return heads;
}

/// In fp64, for valid operands on the host and the arguments that were made from them.
void write_reference(const CacheWriteSpec& spec, const CacheWriteOperands& operands,
                     const device::cache::WriteArguments& arguments) {
  const auto& [queries, keys, values] = arguments.parts;
  for (int64_t token = 0; token < operands.key.shape[0]; ++token) {
    const int slot = arguments.slots[token];
    const Values cos_sin = cache::angles_of(arguments, operands.cos_sin, token);
    const auto with_rope = [&](const device::cache::Part& part, int64_t count,
                               const TensorView& norm) {
      std::vector<Values> heads =
          normalized_heads(spec, part, token, count, norm, operands.epsilon);
      for (Values& head : heads) cache::rotate(head, cos_sin, spec.interleaved);
      return heads;
    };
    const auto store = [&](const device::cache::Part& part, int64_t head, Values row,
                           std::optional<float> scale) {
      cache::store(arguments, part, operands.key_cache.dtype, slot, head, std::move(row), scale);
    };

    const auto query_heads = with_rope(queries, spec.query_heads, operands.query_norm);
    for (int64_t head = 0; head < spec.query_heads; ++head) {
      encode(spec.dtype, query_heads[head], queries.output.at(0, token, head));
    }
    if (!device::cache::is_in_cache(slot, arguments.slot_count, arguments.status)) continue;
    const auto key_heads = with_rope(keys, spec.kv_heads, operands.key_norm);
    for (int64_t head = 0; head < spec.kv_heads; ++head) {
      store(keys, head, key_heads[head], operands.key_scale);
      Values value =
          cache::read(spec.dtype, values.input.at(0, token, head), attention::value_dim(spec));
      if (spec.normalizes_values) cache::normalize(value, operands.epsilon);
      store(values, head, std::move(value), operands.value_scale);
    }
  }
}

}  // namespace

template <>
struct Op<CacheWriteSpec> : OpOf<CacheWritePlan> {
  static constexpr const char* kName = "CacheWritePlan";

  static void check(const Spec& spec) {
    require_range("query_heads", spec.query_heads, 0, 1024);
    cache::require_head_shape(spec);
    attention::require_types(spec.dtype, spec.cache);
    const int64_t rotary_dim = spec.rotary_dim.value_or(0);
    require(rotary_dim >= 0 && rotary_dim <= spec.head_dim && rotary_dim % 2 == 0,
            "rotary_dim: expected an even number up to ", spec.head_dim, ", got ", rotary_dim);
    require(!spec.normalizes_values || attention::value_dim(spec) <= spec.head_dim,
            "value_dim: expected at most head_dim, ", spec.head_dim,
            ", with normalizes_values, got ", attention::value_dim(spec));
  }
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
  static int64_t slot_count(const TensorView& pool) {
    return pool.shape[0] * (pool.rank() == 4 ? pool.shape[1] : 1);
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    require(o.value_cache.rank() == o.key_cache.rank(),
            "value_cache: expected the rank of key_cache, ", o.key_cache, ", got ", o.value_cache);
    require(slot_count(o.key_cache) < int64_t{1} << 31,
            "key_cache: expected under 2^31 slots, got ", o.key_cache);
  }

  static device::cache::WriteArguments arguments(const Spec& spec, const Operands& o,
                                                 device::FaultRecord* faults) {
    const auto part = [](const TensorView& input, const TensorView& output, const TensorView& norm,
                         std::optional<float> scale) {
      return cache::part_of(cache::heads_of(input), cache::heads_of(output), output.dtype, norm,
                            scale);
    };
    const TensorView& pool = o.key_cache;
    return cache::write_arguments(
        o,
        {part(o.query, o.query_output.is_set() ? o.query_output : o.query, o.query_norm, 1),
         part(o.key, pool, o.key_norm, o.key_scale),
         part(o.value, o.value_cache, {}, o.value_scale)},
        slot_count(pool), pool.shape[pool.rank() - 3], spec.query_heads, spec.kv_heads, faults);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    write_reference(spec, o, arguments(spec, o, faults));
  }

  Op(const Spec& spec, KernelList& kernels) {
    const device::cache::Pairing pairing = pairing_of(spec);
    kernel = kernels.add(entry_kernel(
        "cache_write", "ops/cache/kernels/cache.cuh", "cache::WriteArguments",
        spec.norms_span_heads ? "cache::kMostRowThreads" : "cache::kThreads",
        concat("using namespace cache;\n  write_cache<Pairing{", pairing.head_dim, ", ",
               pairing.rotary_dim, ", ", pairing.interleaved, ", ", pairing.value_dim, "}, Norms{",
               spec.norms_span_heads, ", ", spec.normalizes_values, "}, ", element_type(spec.dtype),
               ", ", element_type(spec.cache.value_or(spec.dtype)), ">(arguments)")));
  }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const device::cache::Pairing pairing = pairing_of(spec);
    if (spec.norms_span_heads) {
      const int64_t heads = std::max(spec.query_heads, pairing.value_slices() * spec.kv_heads);
      const int64_t threads = std::min<int64_t>(
          round_up(heads * pairing.lanes(), device::kWarpSize), device::cache::kMostRowThreads);
      return launches.add(kernel, pdl_launch({o.key.shape[0], 3}, threads),
                          arguments(spec, o, launches.faults()));
    }
    const int64_t threads =
        (spec.query_heads + (1 + pairing.value_slices()) * spec.kv_heads) * pairing.lanes();
    const Grid grid{o.key.shape[0], ceil_div(threads, device::cache::kThreads)};
    launches.add(kernel, pdl_launch(grid, device::cache::kThreads),
                 arguments(spec, o, launches.faults()));
  }

  KernelId kernel;
};

template class Plan<CacheWriteSpec, CacheWriteOperands>;

}  // namespace sluice
