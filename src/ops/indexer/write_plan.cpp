#include <cmath>
#include <cstring>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/cache/writing.hpp"
#include "ops/indexer/shape.hpp"
#include "plan/plan.hpp"
#include "sluice/ops/indexer.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {

template <>
struct Op<IndexerWriteSpec> : OpOf<IndexerWritePlan> {
  static constexpr const char* kName = "IndexerWritePlan";

  static void check(const Spec& spec) {
    indexer::require_shape(spec);
    attention::require_types(spec.dtype, {});
    require(spec.rotary_dim >= 0 && spec.rotary_dim <= spec.head_dim && spec.rotary_dim % 2 == 0,
            "rotary_dim: expected an even number up to ", spec.head_dim, ", got ", spec.rotary_dim);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},           {"e4m3", DType::E4M3},
            {"heads", spec.heads},           {"head_dim", spec.head_dim},
            {"rotary_dim", spec.rotary_dim}, {"tokens", size_up_to(kMaxExtent - 1)},
            {"positions", AtMost{INT32_MAX}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("key", o.key, "dtype[tokens, head_dim]", ""),
        reads("query", o.query, "dtype[tokens, heads, head_dim]", ""),
        reads("weights", o.weights, "f32 or dtype[tokens, heads]",
              "Each head's weight in a score."),
        writes("key_cache", o.key_cache, "e4m3[pages, page_size, head_dim]", "Under 2^31 slots.")
            .aligned(),
        writes("key_scales", o.key_scales, "f32[pages, page_size]", "Powers of two."),
        writes("query_output", o.query_output, "e4m3[tokens, heads, head_dim]", "").aligned(),
        writes("weights_output", o.weights_output, "f32[tokens, heads]",
               "The weights, times their queries' scales, over sqrt(heads * head_dim)."),
        reads("slots", o.slots, "index[tokens]",
              "page * page_size + place in the page. -1 stores nothing.")
            .reads_i64(),
        reads("cos_sin", o.cos_sin, "f32 or dtype[positions, rotary_dim] with rotary_dim",
              "RoPE's table: a row's cosines, then its sines."),
        reads("positions", o.positions, "index[tokens] with rotary_dim", "Rows of cos_sin.")
            .reads_i64(),
        reads("norm", o.norm, "f32 or dtype[head_dim] | none",
              "The weight of a LayerNorm of the key, before RoPE."),
        reads("norm_bias", o.norm_bias, "f32 or dtype[head_dim] | none", "Only beside norm."),
        scalar("epsilon", o.epsilon, "Of that norm.", kFromZero)};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    require(o.norm.is_set() || !o.norm_bias.is_set(),
            "norm: expected a weight beside norm_bias, got none");
    attention::require_slots("key_cache", o.key_cache.shape[0], o.key_cache.shape[1]);
  }

  static device::indexer::WriteArguments arguments(const Spec& spec, const Operands& o,
                                                   device::FaultRecord* faults) {
    const Dims& pool = o.key_cache.shape;
    return {.common = cache::write_arguments(
                o,
                {cache::part_of(cache::heads_of(o.query), cache::heads_of(o.query_output),
                                DType::E4M3, {}, 1),
                 cache::part_of(cache::one_head_of(o.key), cache::one_head_of(o.key_cache),
                                DType::E4M3, o.norm, 1),
                 {.output = indexer::scales_of(o.key_scales)}},
                pool[0] * pool[1], pool[1], spec.heads, 1, faults),
            .norm_bias = o.norm_bias.data,
            .weights = o.weights.data,
            .weight_stride = o.weights.strides[0],
            .weights_output = static_cast<float*>(o.weights_output.data),
            .weights_output_stride = o.weights_output.strides[0],
            .bias_type = float_type(o.norm_bias.dtype),
            .weight_type = float_type(o.weights.dtype),
            .weight_factor = static_cast<float>(1 / std::sqrt(spec.heads * spec.head_dim))};
  }

  static void layer_norm(cache::Values& key, const Operands& o) {
    if (!o.norm.is_set()) return;
    const double mean = std::reduce(key.begin(), key.end()) / static_cast<double>(key.size());
    for (double& value : key) value -= mean;
    cache::normalize(key, o.norm, o.epsilon);
    if (!o.norm_bias.is_set()) return;
    const cache::Values bias = cache::read(o.norm_bias.dtype, o.norm_bias.data, std::ssize(key));
    std::ranges::transform(key, bias, key.begin(), std::plus());
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const device::indexer::WriteArguments all = arguments(spec, o, faults);
    const auto& [queries, keys, scales] = all.common.parts;
    for (int64_t token = 0; token < o.key.shape[0]; ++token) {
      const cache::Values cos_sin = cache::angles_of(all.common, o.cos_sin, token);
      cache::Values weights = cache::read(o.weights.dtype, row_start(o.weights, token), spec.heads);
      for (int64_t head = 0; head < spec.heads; ++head) {
        cache::Values query =
            cache::read(spec.dtype, queries.input.at(0, token, head), spec.head_dim);
        cache::rotate(query, cos_sin, spec.interleaved);
        weights[head] *= double{all.weight_factor} *
                         cache::quantize_block(query, queries.output.at(0, token, head));
      }
      encode(DType::F32, weights, row_start(o.weights_output, token));

      const int slot = all.common.slots[token];
      if (!device::cache::is_in_cache(slot, all.common.slot_count, faults)) continue;
      const int64_t page = slot / all.common.page_size, place = slot % all.common.page_size;
      cache::Values key = cache::read(spec.dtype, row_start(o.key, token), spec.head_dim);
      layer_norm(key, o);
      cache::rotate(key, cos_sin, spec.interleaved);
      const float scale = cache::quantize_block(key, keys.output.at(page, place, 0));
      std::memcpy(scales.output.at(page, place, 0), &scale, sizeof(scale));
    }
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(entry_kernel(
            "indexer_write", "ops/indexer/kernels/write.cuh", "indexer::WriteArguments",
            "indexer::kThreads",
            concat("indexer::Writer<cache::Pairing{", spec.head_dim, ", ", spec.rotary_dim, ", ",
                   spec.interleaved, "}, ", element_type(spec.dtype), ">{arguments}.run()")))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    using device::indexer::kThreads;
    const Grid grid{o.key.shape[0], ceil_div((spec.heads + 1) * device::kWarpSize, kThreads)};
    launches.add(kernel, pdl_launch(grid, kThreads), arguments(spec, o, launches.faults()));
  }

  KernelId kernel;
};

template class Plan<IndexerWriteSpec, IndexerWriteOperands>;

}  // namespace sluice
