#include "plan/plan.hpp"

#include <bit>
#include <numbers>

#include "attention/kernels/arguments.cuh"
#include "attention/schedule.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"
#include "runtime/cuda/tensor_map.hpp"
#include "runtime/vectors.hpp"

namespace sluice::attention {
namespace {

using device::attention::Arguments;
using device::attention::Cache;
using device::attention::kChunkBytes;

/// The most partial results that a launch leaves, each of 16 rows.
int64_t slots_of(const Launch& launch) {
  const int64_t blocks = int64_t{launch.grid.x} * launch.grid.y;
  if (launch.tiling.decodes) return 2 * blocks;
  // The kernel's shares are rounded in f32.
  return device::attention::kSplitsPerBlock * (blocks + 1 + blocks / 256) *
         launch.tiling.warps_rows;
}

/// A view with no keys may have no memory, but a copy needs an address even when it reads nothing.
Cache cache_of(const TensorView& view, const void* zeros) {
  if (view.shape[0] == 0) return {static_cast<const uint8_t*>(zeros), 0, 0, 0};
  const int heads = view.rank() - 2;
  return {static_cast<const uint8_t*>(view.data), pitch_of(view, 0), pitch_of(view, heads - 1),
          pitch_of(view, heads)};
}

/// The innermost axis runs over all heads of a key, which leaves four for chunks, keys and pages.
void encode_cache_map(device::TensorMap& map, const Tiling& tiling, const AttentionSpec& spec,
                      const Cache& cache, int64_t first_extent, int chunks) {
  constexpr int kChunkWords = kChunkBytes / 8;
  const int64_t words = (spec.kv_heads - 1) * cache.head_pitch / 8 + kChunkWords;
  const int64_t extent = std::max<int64_t>(first_extent, 1);
  if (tiling.box_keys == 0) {
    cuda::encode(map, {.data = cache.data,
                       .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                       .shape = {words, extent, chunks},
                       .pitches = {cache.key_pitch, kChunkBytes},
                       .box = {kChunkWords, tiling.keys, chunks},
                       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
    return;
  }
  cuda::encode<5>(map,
                  {.data = cache.data,
                   .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                   .shape = {words, 8, chunks, spec.page_size / 8, extent},
                   .pitches = {cache.key_pitch, kChunkBytes, 8 * cache.key_pitch, cache.page_pitch},
                   .box = {kChunkWords, 8, chunks, tiling.box_keys / 8, 1},
                   .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

void encode_query_map(Arguments& arguments, const TensorView& query) {
  cuda::encode(arguments.query_map,
               {.data = query.data,
                .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                .shape = {query.shape[2], query.shape[1], query.shape[0]},
                .pitches = {pitch_of(query, 1), pitch_of(query, 0)},
                .box = {kChunkBytes / 2, arguments.pack, arguments.tile_tokens},
                .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

/// For split-KV's partial results.
struct Workspace {
  float* decode_sums;
  uint32_t* arrivals;
  device::attention::TileCounter* tile_counter;
  float* prefill_sums = nullptr;
  device::attention::MergeSlot* merge_slots = nullptr;
};

/// Null if the decode kernel takes so many queries.
const Launch* prefill_for(const Schedule& schedule, int64_t longest) {
  return schedule.prefill && longest > schedule.tile_tokens(schedule.decode) ? &*schedule.prefill
                                                                             : nullptr;
}

Arguments arguments_for(const AttentionSpec& spec, const Schedule& schedule,
                        const AttentionOperands& operands, const device::attention::Batch& batch,
                        const Workspace& workspace) {
  const double scale = logit_scale(spec, operands);
  const double cap = spec.soft_cap;
  const bool is_paged = spec.page_size > 0;
  return {
      .batch = batch,
      .caches = {cache_of(operands.key, workspace.decode_sums),
                 cache_of(operands.value, workspace.decode_sums)},
      .page_table = static_cast<const uint32_t*>(operands.page_table.data),
      .table_stride = is_paged ? operands.page_table.strides[0] : 0,
      .pages = static_cast<uint32_t>(operands.key.shape[0]),
      .page_shift = is_paged ? std::countr_zero(static_cast<uint64_t>(spec.page_size)) : 0,
      .query = static_cast<const uint16_t*>(operands.query.data),
      .query_stride = pitch_of(operands.query, 0) / 2,
      .query_head_stride = pitch_of(operands.query, 1) / 2,
      .output = static_cast<uint16_t*>(operands.output.data),
      .output_stride = pitch_of(operands.output, 0) / 2,
      .output_head_stride = pitch_of(operands.output, 1) / 2,
      .lse = static_cast<float*>(operands.lse.data),
      .lse_stride = operands.lse.is_set() ? operands.lse.strides[0] : 0,
      .sinks = operands.sinks.data,
      .sinks_are_f32 = operands.sinks.dtype == DType::F32,
      .group = static_cast<int>(spec.query_heads / spec.kv_heads),
      .pack = schedule.pack,
      .packs_per_group = schedule.packs_per_group,
      .packs = static_cast<int>(spec.kv_heads) * schedule.packs_per_group,
      .pack_reciprocal = device::divide_up(1 << 16, schedule.pack),
      .logit_factor = static_cast<float>((cap > 0 ? cap : scale) * std::numbers::log2e),
      .cap_factor = static_cast<float>(cap > 0 ? 2 * std::numbers::log2e * scale / cap : 0),
      .value_scale = operands.value_scale,
      .arrivals = workspace.arrivals,
      .merge_slots = workspace.merge_slots,
      .tile_counter = workspace.tile_counter,
      .dims = {static_cast<int>(spec.head_dim), static_cast<int>(value_dim(spec))},
  };
}

/// Once for each slice of the values that the tiling holds. All slices write the same LSE.
void launch_one(Launches& launches, const AttentionSpec& spec, const Launch& launch,
                KernelId kernel, const AttentionOperands& operands, Arguments& arguments) {
  const Tiling& tiling = launch.tiling;
  if (tiling.warpgroups) encode_query_map(arguments, operands.query);
  while (true) {
    for (int side = 0; tiling.tma && side < 2; ++side) {
      encode_cache_map(arguments.cache_maps[side], tiling, spec, arguments.caches[side],
                       arguments.pages, tiling.chunks(side));
    }
    launches.add(kernel,
                 pdl_launch({launch.grid.x, launch.grid.y}, launch.threads, tiling.shared_bytes()),
                 arguments);
    if (arguments.dims[1] <= tiling.value_dim) return;
    arguments.dims[1] -= tiling.value_dim;
    arguments.caches[1].data += int64_t{tiling.value_dim} * tiling.cache_bytes;
    arguments.output += tiling.value_dim;
  }
}

}  // namespace
}  // namespace sluice::attention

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
    attention::require_head_dim("head_dim", spec.head_dim);
    attention::require_head_dim("value_dim", attention::value_dim(spec));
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
            {"value_dim", attention::value_dim(spec)},
            {"page_size", spec.page_size},
            {"tokens", size_up_to(spec.max_tokens)},
            {"sequences", AtMost{spec.max_batch}},
            {"keys", AtMost{kMaxExtent - 1}},
            {"pages", AtMost{kMaxExtent - 1}}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("query", o.query, "dtype[tokens, query_heads, head_dim]", "").aligned(),
            reads("key", o.key,
                  "cache[keys, kv_heads, head_dim] without page_size | "
                  "cache[pages, page_size, kv_heads, head_dim] with page_size",
                  "")
                .aligned_heads(),
            reads("value", o.value,
                  "cache[keys, kv_heads, value_dim] without page_size | "
                  "cache[pages, page_size, kv_heads, value_dim] with page_size",
                  "")
                .aligned_heads(),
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
            scalar("key_scale", o.key_scale, "Multiplies the stored keys.", kScaleRange),
            scalar("value_scale", o.value_scale, "Multiplies the stored values.", kScaleRange),
            scalar("max_query_length", o.max_query_length,
                   "A promise about query_starts. With 1, only the decode kernel is launched.",
                   kFromOne)};
  }
  static void check(const Spec& spec, const Operands& o) {
    for (const auto& [name, view] : {std::pair{"key", &o.key}, {"value", &o.value}}) {
      require(view->shape[0] == 0 ||
                  spec.kv_heads * pitch_of(*view, view->rank() - 2) < (int64_t{1} << 34),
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

  Op(const Spec& spec, KernelList& list) : schedule(attention::choose_schedule(spec, list.device)) {
    for (const BuiltinKernel& kernel : attention::kernels(schedule, spec.dtype))
      kernels.push_back(list.add(kernel));
  }
  static int64_t size(const Spec& spec, const Operands& o) {
    return attention::batch_of(spec, o).most_tokens;
  }

  /// For sequences of up to `longest` queries.
  attention::Workspace workspace(const Spec& /*spec*/, Carver& carver, int64_t longest) const {
    const auto sums = [&](Area area, const attention::Launch& launch) {
      return carver.take<float>(area, attention::slots_of(launch) * launch.tiling.slot_floats());
    };
    attention::Workspace workspace{
        sums(Area::Zeros, schedule.decode),
        carver.take<uint32_t>(Area::Zeros, attention::slots_of(schedule.decode)),
        carver.take<device::attention::TileCounter>(Area::Zeros, 1)};
    if (const attention::Launch* prefill = attention::prefill_for(schedule, longest)) {
      workspace.prefill_sums = sums(Area::Scratch, *prefill);
      workspace.merge_slots = carver.take<device::attention::MergeSlot>(
          Area::MergeSlots, attention::slots_of(*prefill));
    }
    return workspace;
  }

  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t longest) const {
    const attention::Launch* prefill = attention::prefill_for(schedule, longest);
    const attention::Launch& launch = prefill != nullptr ? *prefill : schedule.decode;
    const attention::Tiling& tiling = launch.tiling;
    return concat(tiling.decodes ? "decode, " : "prefill, ", tiling.warpgroups ? "wgmma " : "mma ",
                  tiling.rows(), "x", tiling.keys, tiling.tma ? ", TMA, " : ", cp.async, ",
                  launch.grid.x * launch.grid.y, " blocks");
  }

  /// The decode kernel, the prefill kernel, or both.
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const device::attention::Batch batch = attention::batch_of(spec, o);
    if (batch.size == 0) return;
    const attention::Workspace parts = workspace(spec, launches.workspace(), batch.most_tokens);
    auto arguments = attention::arguments_for(spec, schedule, o, batch, parts);
    arguments.status = launches.faults();
    const attention::Launch* prefill = attention::prefill_for(schedule, batch.most_tokens);
    const bool may_be_mixed = o.query_starts.is_set() && batch.size > 1;
    if (prefill == nullptr || may_be_mixed) {
      arguments.tile_tokens = arguments.decode_tokens = schedule.tile_tokens(schedule.decode);
      arguments.partial_sums = parts.decode_sums;
      attention::launch_one(launches, spec, schedule.decode, kernels.front(), o, arguments);
    }
    if (prefill != nullptr) {
      arguments.tile_tokens = schedule.tile_tokens(*prefill);
      arguments.partial_sums = parts.prefill_sums;
      attention::launch_one(launches, spec, *prefill, kernels.back(), o, arguments);
    }
  }

  attention::Schedule schedule;
  std::vector<KernelId> kernels;
};

template class Plan<AttentionSpec, AttentionOperands>;

}  // namespace sluice
