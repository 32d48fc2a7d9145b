#include "ops/attention/launcher.hpp"

#include <bit>
#include <numbers>

#include "attention/source.hpp"
#include "ops/attention/batch.hpp"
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
                      const Cache& cache, int64_t first_extent) {
  constexpr int kChunkWords = kChunkBytes / 8;
  const int64_t words = (spec.kv_heads - 1) * cache.head_pitch / 8 + kChunkWords;
  const int64_t extent = std::max<int64_t>(first_extent, 1);
  const int chunks = tiling.key_chunks();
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

}  // namespace

Launcher::Launcher(const AttentionSpec& spec, KernelList& list)
    : spec_(spec), schedule_(choose_schedule(spec, list.device)) {
  for (const BuiltinKernel& kernel : kernels(schedule_, spec.dtype))
    kernels_.push_back(list.add(kernel));
}

const Launch* Launcher::prefill_for(int64_t longest) const {
  return schedule_.prefill && longest > schedule_.tile_tokens(schedule_.decode)
             ? &*schedule_.prefill
             : nullptr;
}

Launcher::Workspace Launcher::workspace(Carver& carver, int64_t longest) const {
  const auto sums = [&](Area area, const Launch& launch) {
    return carver.take<float>(area, slots_of(launch) * launch.tiling.slot_floats());
  };
  Workspace workspace{sums(Area::Zeros, schedule_.decode),
                      carver.take<uint32_t>(Area::Zeros, slots_of(schedule_.decode)),
                      carver.take<device::attention::TileCounter>(Area::Zeros, 1)};
  if (const Launch* prefill = prefill_for(longest)) {
    workspace.prefill_sums = sums(Area::Scratch, *prefill);
    workspace.merge_slots =
        carver.take<device::attention::MergeSlot>(Area::MergeSlots, slots_of(*prefill));
  }
  return workspace;
}

std::string Launcher::describe(int64_t longest) const {
  const Launch* prefill = prefill_for(longest);
  const Launch& launch = prefill != nullptr ? *prefill : schedule_.decode;
  const Tiling& tiling = launch.tiling;
  return concat(tiling.decodes ? "decode, " : "prefill, ", tiling.warpgroups ? "wgmma " : "mma ",
                tiling.rows(), "x", tiling.keys, tiling.tma ? ", TMA, " : ", cp.async, ",
                launch.grid.x * launch.grid.y, " blocks");
}

Arguments Launcher::arguments_for(const AttentionOperands& operands,
                                  const device::attention::Batch& batch,
                                  const Workspace& workspace) const {
  const double scale = logit_scale(spec_, operands);
  const double cap = spec_.soft_cap;
  const bool is_paged = spec_.page_size > 0;
  return {
      .batch = batch,
      .caches = {cache_of(operands.key, workspace.decode_sums),
                 cache_of(operands.value, workspace.decode_sums)},
      .page_table = static_cast<const uint32_t*>(operands.page_table.data),
      .table_stride = is_paged ? operands.page_table.strides[0] : 0,
      .pages = static_cast<uint32_t>(operands.key.shape[0]),
      .page_shift = is_paged ? std::countr_zero(static_cast<uint64_t>(spec_.page_size)) : 0,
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
      .group = static_cast<int>(spec_.query_heads / spec_.kv_heads),
      .pack = schedule_.pack,
      .packs_per_group = schedule_.packs_per_group,
      .packs = static_cast<int>(spec_.kv_heads) * schedule_.packs_per_group,
      .pack_reciprocal = device::divide_up(1 << 16, schedule_.pack),
      .logit_factor = static_cast<float>((cap > 0 ? cap : scale) * std::numbers::log2e),
      .cap_factor = static_cast<float>(cap > 0 ? 2 * std::numbers::log2e * scale / cap : 0),
      .value_scale = operands.value_scale,
      .arrivals = workspace.arrivals,
      .merge_slots = workspace.merge_slots,
      .tile_counter = workspace.tile_counter,
  };
}

void Launcher::launch(Launches& launches, const AttentionOperands& operands) const {
  const device::attention::Batch batch = batch_of(spec_, operands);
  if (batch.size == 0) return;
  const Workspace parts = workspace(launches.workspace(), batch.most_tokens);
  Arguments arguments = arguments_for(operands, batch, parts);
  arguments.status = launches.faults();
  const Launch* prefill = prefill_for(batch.most_tokens);
  const bool may_be_mixed = operands.query_starts.is_set() && batch.size > 1;
  if (prefill == nullptr || may_be_mixed) {
    arguments.decode_tokens = schedule_.tile_tokens(schedule_.decode);
    arguments.partial_sums = parts.decode_sums;
    launch_one(launches, schedule_.decode, kernels_.front(), operands, arguments);
  }
  if (prefill != nullptr) {
    arguments.partial_sums = parts.prefill_sums;
    launch_one(launches, *prefill, kernels_.back(), operands, arguments);
  }
}

void Launcher::launch_one(Launches& launches, const Launch& launch, KernelId kernel,
                          const AttentionOperands& operands, Arguments& arguments) const {
  const Tiling& tiling = launch.tiling;
  arguments.tile_tokens = schedule_.tile_tokens(launch);
  for (int i = 0; tiling.tma && i < 2; ++i) {
    encode_cache_map(arguments.cache_maps[i], tiling, spec_, arguments.caches[i], arguments.pages);
  }
  if (tiling.warpgroups) encode_query_map(arguments, operands.query);
  launches.add(kernel,
               pdl_launch({launch.grid.x, launch.grid.y}, launch.threads, tiling.shared_bytes()),
               arguments);
}

}  // namespace sluice::attention
