#include "ops/attention/append.hpp"

#include "ops/attention/batch.hpp"

namespace sluice::attention {
namespace {

CacheWriteSpec write_spec(const AttentionSpec& spec) {
  const Append append = spec.append.value_or(Append{});
  return {.query_heads = spec.query_heads,
          .kv_heads = spec.kv_heads,
          .head_dim = spec.head_dim,
          .dtype = spec.dtype,
          .cache = spec.cache,
          .rotary_dim = append.rotary_dim,
          .interleaved = append.interleaved,
          .value_dim = spec.value_dim,
          .norms_span_heads = append.norms_span_heads,
          .normalizes_values = append.normalizes_values};
}

CacheWriteOperands write_operands(const AttentionOperands& o, const TensorView& query_output) {
  const auto unless_one = [](float scale) {
    return scale != 1 ? std::optional(scale) : std::nullopt;
  };
  return {.query = o.query,
          .key = o.new_key,
          .value = o.new_value,
          .query_output = query_output,
          .key_cache = o.key,
          .value_cache = o.value,
          .slots = o.slots,
          .positions = o.positions,
          .cos_sin = o.cos_sin,
          .query_norm = o.query_norm,
          .key_norm = o.key_norm,
          .epsilon = o.epsilon,
          .key_scale = unless_one(o.key_scale),
          .value_scale = unless_one(o.value_scale)};
}

}  // namespace

void Appender::check(const AttentionSpec& spec) {
  require(spec.page_size > 0, "page_size: expected a paged cache with append, got 0");
  require(spec.query != DType::E4M3, "query: expected ", spec.dtype, " with append, got e4m3");
  CacheWriter::check(write_spec(spec));
}

AttentionOperands Appender::reference(const AttentionSpec& spec, AttentionOperands operands,
                                      device::FaultRecord* faults) {
  const TensorView queries = allocate_host_tensor(spec.dtype, operands.query.shape);
  CacheWriter::reference(write_spec(spec), write_operands(operands, queries), faults);
  operands.query = queries;
  return operands;
}

Appender::Appender(const AttentionSpec& spec, KernelList& kernels)
    : spec_(write_spec(spec)),
      decode_(AppendDecode::if_possible(spec, spec_, kernels)),
      writer_(spec_, kernels) {}

TensorView Appender::workspace(Carver& carver, int64_t tokens) const {
  return carver.tensor(spec_.dtype, {tokens, spec_.query_heads, spec_.head_dim});
}

std::string Appender::describe(int64_t longest, const std::string& attention) const {
  std::string apart = "cache write, then " + attention;
  if (!decode_ || longest != 1) return apart;
  return concat("appending decode, for one sequence up to ", decode_->most_keys(1),
                " keys (otherwise ", apart, ")");
}

void Appender::launch(const Core& core, const AttentionOperands& operands,
                      Launches& launches) const {
  if (decode_ && decode_->takes(operands)) {
    return decode_->launch(
        operands, CacheWriter::arguments(spec_, write_operands(operands, {}), launches.faults()),
        launches);
  }
  AttentionOperands rotated = operands;
  rotated.query = workspace(launches.workspace(), operands.query.shape[0]);
  writer_.launch(write_operands(operands, rotated.query), launches);
  core.launch(rotated, launches);
}

}  // namespace sluice::attention
