#include "ops/attention/arguments.hpp"

#include <numbers>

#include "ops/attention/batch.hpp"
#include "runtime/cuda/tensor_map.hpp"
#include "runtime/vectors.hpp"

namespace sluice::attention {
namespace {

using device::attention::Cache;
using device::attention::kChunkBytes;

/// A view with no keys may have no memory, but a copy needs an address even when it reads nothing.
Cache cache_of(const TensorView& view, const void* anywhere) {
  if (view.shape[0] == 0) return {static_cast<const uint8_t*>(anywhere), 0, 0, 0};
  const int heads = view.rank() - 2;
  return {static_cast<const uint8_t*>(view.data), pitch_of(view, 0), pitch_of(view, heads - 1),
          pitch_of(view, heads)};
}

/// The innermost axis runs over all heads of a key, which leaves four for chunks, keys and pages.
void encode_cache_map(device::TensorMap& map, const Tiling& tiling, const CoreSpec& spec,
                      const Cache& cache, int64_t first_extent, int chunks) {
  const int64_t heads = spec.kv_heads / (tiling.pairs_heads ? 2 : 1);
  constexpr int kChunkWords = kChunkBytes / 8;
  const int64_t words = (heads - 1) * cache.head_pitch / 8 + kChunkWords;
  const int64_t extent = std::max<int64_t>(first_extent, 1);
  const int chunk_pitch = kChunkBytes - tiling.chunk_overlap();
  if (tiling.box_keys == 0) {
    cuda::encode(map, {.data = cache.data,
                       .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                       .shape = {words, extent, chunks},
                       .pitches = {cache.key_pitch, chunk_pitch},
                       .box = {kChunkWords, tiling.keys, chunks},
                       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
    return;
  }
  cuda::encode<5>(map,
                  {.data = cache.data,
                   .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                   .shape = {words, 8, chunks, spec.page_size / 8, extent},
                   .pitches = {cache.key_pitch, chunk_pitch, 8 * cache.key_pitch, cache.page_pitch},
                   .box = {kChunkWords, 8, chunks, tiling.box_keys / 8, 1},
                   .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

device::attention::Gates gates_of(const TensorView& view) {
  if (!view.is_set()) return {};
  return {static_cast<const uint8_t*>(view.data), pitch_of(view, 0), pitch_of(view, 1),
          float_type(view.dtype)};
}

device::attention::Trees trees_of(const TensorView& parents) {
  if (!parents.is_set()) return {};
  return {static_cast<const int*>(parents.data), parents.strides[0],
          static_cast<int>(parents.shape[1])};
}

}  // namespace

Arguments arguments_for(const CoreSpec& spec, const Schedule& schedule,
                        const AttentionOperands& operands, const device::attention::Batch& batch,
                        const void* anywhere) {
  const double scale = logit_scale(spec, operands);
  const double cap = spec.soft_cap;
  const bool is_paged = operands.page_table.is_set();
  const int64_t page_size = operands.key.rank() == 4 ? operands.key.shape[1] : 1;
  return {
      .batch = batch,
      .caches = {cache_of(operands.key, anywhere), cache_of(operands.value, anywhere)},
      .page_table = static_cast<const uint32_t*>(operands.page_table.data),
      .table_stride = is_paged ? operands.page_table.strides[0] : 0,
      .pages = static_cast<uint32_t>(operands.key.shape[0]),
      .page_size = device::attention::PageSize::of(page_size),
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
      .dims = {static_cast<int>(spec.head_dim), static_cast<int>(value_dim(spec))},
      .gates = gates_of(operands.gate),
      .trees = trees_of(operands.draft_parents),
      .heads = static_cast<int>(spec.query_heads),
  };
}

void encode_cache_maps(Arguments& arguments, const CoreSpec& spec, const Tiling& tiling) {
  for (int side = 0; side < (spec.latent ? 1 : 2); ++side) {
    encode_cache_map(arguments.cache_maps[side], tiling, spec, arguments.caches[side],
                     arguments.pages, tiling.chunks(tiling.loaded(side)));
  }
}

void encode_query_map(Arguments& arguments, const TensorView& query) {
  cuda::encode(
      arguments.query_map,
      {.data = query.data,
       .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
       .shape = {byte_size(query.dtype, query.shape[2]) / 2, query.shape[1], query.shape[0]},
       .pitches = {pitch_of(query, 1), pitch_of(query, 0)},
       .box = {kChunkBytes / 2, arguments.pack, arguments.tile_tokens},
       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

}  // namespace sluice::attention
