#include "ops/cache/writer.hpp"

#include "formats/host_matrix.hpp"
#include "ops/cache/writing.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {
namespace {

using cache::Values;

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

device::cache::Pairing pairing_of(const CacheWriteSpec& spec) {
  return {static_cast<int>(spec.head_dim),
          static_cast<int>(spec.rotary_dim.value_or(spec.head_dim)), spec.interleaved,
          static_cast<int>(attention::value_dim(spec))};
}

std::string initializer(const device::cache::Pairing& p) {
  return concat("cache::Pairing{", p.head_dim, ", ", p.rotary_dim, ", ", p.interleaved, ", ",
                p.value_dim, ", ", p.most_run, ", ", p.most_lanes, "}");
}

void CacheWriter::check(const CacheWriteSpec& spec) {
  require_range("query_heads", spec.query_heads, 0, 1024);
  cache::require_head_shape(spec);
  attention::require_types(spec.dtype, spec.cache);
  const int64_t rotary_dim = spec.rotary_dim.value_or(0);
  require(rotary_dim >= 0 && rotary_dim <= spec.head_dim && rotary_dim % 2 == 0,
          "rotary_dim: expected an even number up to ", spec.head_dim, ", got ", rotary_dim);
  require(!spec.normalizes_values || attention::value_dim(spec) <= spec.head_dim,
          "value_dim: expected at most head_dim, ", spec.head_dim, ", with normalizes_values, got ",
          attention::value_dim(spec));
}

device::cache::WriteArguments CacheWriter::arguments(const CacheWriteSpec& spec,
                                                     const CacheWriteOperands& o,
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
       part(o.key, pool, o.key_norm, o.key_scale), part(o.value, o.value_cache, {}, o.value_scale)},
      slot_count(pool), pool.shape[pool.rank() - 3], spec.query_heads, spec.kv_heads, faults);
}

void CacheWriter::reference(const CacheWriteSpec& spec, const CacheWriteOperands& operands,
                            device::FaultRecord* faults) {
  write_reference(spec, operands, arguments(spec, operands, faults));
}

CacheWriter::CacheWriter(const CacheWriteSpec& spec, KernelList& kernels)
    : spec_(spec),
      kernel_(kernels.add(
          entry_kernel("cache_write", "ops/cache/kernels/cache.cuh", "cache::WriteArguments",
                       spec.norms_span_heads ? "cache::kMostRowThreads" : "cache::kThreads",
                       concat("using namespace cache;\n  write_cache<",
                              initializer(pairing_of(spec)), ", Norms{", spec.norms_span_heads,
                              ", ", spec.normalizes_values, "}, ", element_type(spec.dtype), ", ",
                              element_type(spec.cache.value_or(spec.dtype)), ">(arguments)")))) {}

void CacheWriter::launch(const CacheWriteOperands& o, Launches& launches) const {
  const device::cache::Pairing pairing = pairing_of(spec_);
  if (spec_.norms_span_heads) {
    const int64_t heads = std::max(spec_.query_heads, pairing.value_slices() * spec_.kv_heads);
    const int64_t threads = std::min<int64_t>(round_up(heads * pairing.lanes(), device::kWarpSize),
                                              device::cache::kMostRowThreads);
    return launches.add(kernel_, pdl_launch({o.key.shape[0], 3}, threads),
                        arguments(spec_, o, launches.faults()));
  }
  const int64_t threads =
      (spec_.query_heads + (1 + pairing.value_slices()) * spec_.kv_heads) * pairing.lanes();
  const Grid grid{o.key.shape[0], ceil_div(threads, device::cache::kThreads)};
  launches.add(kernel_, pdl_launch(grid, device::cache::kThreads),
               arguments(spec_, o, launches.faults()));
}

}  // namespace sluice
