#include "ops/attention/launcher.hpp"

#include <bit>
#include <numbers>

#include "attention/source.hpp"
#include "ops/attention/checks.hpp"
#include "ops/attention/heads.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/cuda/tensor_map.hpp"

namespace sluice::attention {
namespace {

using device::attention::Arguments;
using device::attention::Cache;
using device::attention::kChunkBytes;

cuuint64_t size(int64_t value) { return value; }
cuuint32_t side(int value) { return value; }

/// The most partial results that a launch leaves, each of one team.
int64_t slots_of(const Launch& launch) {
  const int64_t blocks = int64_t{launch.grid.x} * launch.grid.y;
  if (launch.tiling.decodes) return 2 * blocks;
  // The kernel's shares are rounded in f32.
  return device::attention::kPartsPerBlock * (blocks + 1 + blocks / 256) * launch.tiling.warps_rows;
}

/// A view with no keys may have no memory, but a copy needs an address even when it reads nothing.
Cache cache_of(const TensorView& view, const TensorView& any_memory) {
  if (view.shape[0] == 0) return {static_cast<const uint8_t*>(any_memory.data), 0, 0, 0};
  const int heads = view.rank() - 2;
  return {static_cast<const uint8_t*>(view.data), pitch_of(view, 0), pitch_of(view, heads - 1),
          pitch_of(view, heads)};
}

/// The innermost axis runs over all heads of a key, which leaves four for chunks, keys and pages.
void encode_cache_map(device::TensorMap& map, const Tiling& tiling, const AttentionSpec& spec,
                      const Cache& cache, int64_t first_extent) {
  constexpr int kChunkWords = kChunkBytes / 8;
  const cuuint64_t words = (spec.kv_heads - 1) * cache.head_pitch / 8 + kChunkWords;
  const cuuint64_t extent = std::max<int64_t>(first_extent, 1);
  const int chunks = tiling.key_chunks();
  if (tiling.piece_keys == 0) {
    cuda::encode(map, {.data = cache.data,
                       .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                       .shape = {words, extent, size(chunks)},
                       .pitches = {size(cache.key_pitch), kChunkBytes},
                       .box = {kChunkWords, side(tiling.keys), side(chunks)},
                       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
    return;
  }
  cuda::encode<5>(map, {.data = cache.data,
                        .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                        .shape = {words, 8, size(chunks), size(spec.page_size / 8), extent},
                        .pitches = {size(cache.key_pitch), kChunkBytes, size(8 * cache.key_pitch),
                                    size(cache.page_pitch)},
                        .box = {kChunkWords, 8, side(chunks), side(tiling.piece_keys / 8), 1},
                        .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

void encode_query_map(Arguments& arguments, const TensorView& query) {
  cuda::encode(arguments.query_map,
               {.data = query.data,
                .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                .shape = {size(query.shape[2]), size(query.shape[1]), size(query.shape[0])},
                .pitches = {size(pitch_of(query, 1)), size(pitch_of(query, 0))},
                .box = {kChunkBytes / 2, side(arguments.pack), side(arguments.tile_tokens)},
                .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

}  // namespace

Launcher::Launcher(const Stream& stream, const AttentionSpec& spec) : spec_(spec) {
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  schedule_ = choose_schedule(spec, context.properties());
  kernels_ = load_builtins(context, kernels(schedule_, spec.dtype));
  const auto slots_for = [&](const Launch& launch) {
    return stream.allocate(DType::F32, {slots_of(launch), launch.tiling.slot_floats()});
  };
  decode_sums_ = slots_for(schedule_.decode);
  arrivals_ = stream.allocate<uint32_t>(slots_of(schedule_.decode));
  if (schedule_.prefill) {
    prefill_sums_ = slots_for(*schedule_.prefill);
    merge_slots_ = stream.allocate<device::attention::MergeSlot>(slots_of(*schedule_.prefill));
    stream.fill_bytes(merge_slots_, 0);
  }
  dealer_ = stream.allocate<device::attention::Dealer>(1);
  for (const TensorView* view : {&decode_sums_, &arrivals_, &dealer_}) stream.fill_bytes(*view, 0);
}

Arguments Launcher::arguments_for(const AttentionOperands& operands) const {
  const double scale = logit_scale(spec_, operands);
  const double cap = spec_.soft_cap;
  const bool is_paged = spec_.page_size > 0;
  return {
      .batch = batch_of(spec_, operands),
      .caches = {cache_of(operands.key, decode_sums_), cache_of(operands.value, decode_sums_)},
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
      .arrivals = static_cast<uint32_t*>(arrivals_.data),
      .merge_slots = static_cast<device::attention::MergeSlot*>(merge_slots_.data),
      .dealer = static_cast<device::attention::Dealer*>(dealer_.data),
  };
}

void Launcher::launch(cuda::Submission& submission, const AttentionOperands& operands,
                      const Status& status) const {
  for_each_input(operands,
                 [&](const char*, const TensorView& input) { submission.use(input.owner); });
  for (const TensorView* view : {&operands.output, &operands.lse, &status.view(), &decode_sums_,
                                 &arrivals_, &prefill_sums_, &merge_slots_, &dealer_}) {
    submission.use(view->owner);
  }
  Arguments arguments = arguments_for(operands);
  arguments.status = record_of(status);
  const int decode_tokens = schedule_.tile_tokens(schedule_.decode);
  const bool prefills = static_cast<int>(arguments.batch.most_tokens) > decode_tokens;
  const bool may_be_mixed = operands.query_starts.is_set() && arguments.batch.size > 1;
  if (!prefills || may_be_mixed) {
    arguments.decode_tokens = decode_tokens;
    launch_one(submission, schedule_.decode, kernels_.front(), operands, arguments);
  }
  if (prefills && schedule_.prefill) {
    launch_one(submission, *schedule_.prefill, kernels_.back(), operands, arguments);
  }
}

void Launcher::launch_one(const cuda::Submission& submission, const Launch& launch,
                          CUfunction kernel, const AttentionOperands& operands,
                          Arguments& arguments) const {
  const Tiling& tiling = launch.tiling;
  arguments.partial_sums =
      static_cast<float*>((tiling.decodes ? decode_sums_ : prefill_sums_).data);
  arguments.tile_tokens = schedule_.tile_tokens(launch);
  for (int i = 0; tiling.tma && i < 2; ++i) {
    encode_cache_map(arguments.cache_maps[i], tiling, spec_, arguments.caches[i], arguments.pages);
  }
  if (tiling.warpgroups) encode_query_map(arguments, operands.query);
  cuda::launch_with(submission, kernel,
                    {.grid = launch.grid,
                     .block = {static_cast<uint32_t>(launch.threads)},
                     .shared_bytes = static_cast<uint32_t>(tiling.shared_bytes()),
                     .dependent = true},
                    arguments);
}

}  // namespace sluice::attention
