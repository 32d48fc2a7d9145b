#include "ops/attention/core.hpp"

#include "core/sizes.hpp"
#include "ops/attention/arguments.hpp"
#include "ops/attention/batch.hpp"

namespace sluice::attention {
namespace {

using device::attention::Cache;
using device::attention::kChunkBytes;

/// The most partial results that a launch leaves, each of 16 rows.
int64_t slots_of(const Launch& launch) {
  const int64_t blocks = int64_t{launch.grid.x} * launch.grid.y;
  if (launch.tiling.decodes) return 2 * blocks * launch.tiling.warps_rows;
  // The kernel's shares are rounded in f32.
  return device::attention::kSplitsPerBlock * (blocks + 1 + blocks / 256) *
         launch.tiling.warps_rows;
}

/// For sequences of up to `longest` queries, or those of them that are not prefill's.
const Launch& decode_for(const Schedule& schedule, int64_t longest) {
  return schedule.verify && longest > schedule.tile_tokens(schedule.decode) ? *schedule.verify
                                                                            : schedule.decode;
}

/// What takes that one's place if the cache's layout allows, or null.
const Launch* paired_decode_for(const Schedule& schedule, int64_t longest) {
  const std::optional<Launch>& paired = schedule.paired_decode;
  return paired && longest <= schedule.tile_tokens(*paired) ? &*paired : nullptr;
}

/// Makes each two KV heads one, if they lie side by side.
bool pair_heads(Arguments& arguments) {
  const auto is_half_chunk = [](const Cache& cache) { return 2 * cache.head_pitch == kChunkBytes; };
  if (!std::ranges::all_of(arguments.caches, is_half_chunk)) return false;
  for (Cache& cache : arguments.caches) cache.head_pitch *= 2;
  arguments.group = arguments.pack *= 2;
  arguments.packs /= 2;
  arguments.pack_reciprocal = device::divide_up(1 << 16, arguments.pack);
  return true;
}

/// Null if decode takes them all.
const Launch* prefill_for(const Schedule& schedule, int64_t longest) {
  if (schedule.long_prefill && longest >= kLongPrefill) return &*schedule.long_prefill;
  return schedule.prefill && longest > schedule.decode_tokens ? &*schedule.prefill : nullptr;
}

/// Batch invariance spreads the segments of sequences with up to so many queries.
int spread_tokens(const CoreSpec& spec, const Schedule& schedule) {
  return spec.latent ? std::max(schedule.decode_tokens, 16) : schedule.decode_tokens;
}

/// As many as a call can use, up to a limit. A sequence that gets none is slower, with the same
/// bits.
int64_t spread_slots(const CoreSpec& spec, const Schedule& schedule) {
  constexpr int64_t kMostFloats = 16 << 20;
  const int64_t tokens =
      std::min<int64_t>(spec.max_tokens, (spec.listed ? spec.max_tokens : spec.max_batch) *
                                             spread_tokens(spec, schedule));
  return std::min(tokens * ceil_div(spec.max_context, device::attention::kSegmentKeys),
                  kMostFloats / (spec.query_heads * schedule.decode.tiling.spread_floats()));
}

Core::Workspace invariant_workspace(const CoreSpec& spec, const Schedule& schedule,
                                    Carver& carver) {
  int64_t total_floats = 0;
  for (const Launch* launch : schedule.launches()) {
    if (launch->folds || launch->tiling.has_shared_total()) continue;
    total_floats = std::max(
        total_floats, int64_t{launch->grid.x} * launch->grid.y * launch->tiling.total_floats());
  }
  return {.decode_sums =
              carver.take<float>(Area::Scratch, spread_slots(spec, schedule) * spec.query_heads *
                                                    schedule.decode.tiling.spread_floats()),
          .arrivals = nullptr,
          .tile_counter = carver.take<device::attention::TileCounter>(Area::Zeros, 1),
          .segment_totals = carver.take<float>(Area::Scratch, total_floats)};
}

/// Once for each slice of the values that the tiling holds. All slices write the same LSE.
void launch_one(Launches& launches, const CoreSpec& spec, const Launch& launch, KernelId kernel,
                const AttentionOperands& operands, Arguments& arguments) {
  const Tiling& tiling = launch.tiling;
  if (tiling.has_query_map()) encode_query_map(arguments, operands.query);
  while (true) {
    if (tiling.tma) encode_cache_maps(arguments, spec, tiling);
    launches.add(kernel,
                 pdl_launch({launch.grid.x, launch.grid.y}, launch.threads, tiling.shared_bytes()),
                 arguments);
    if (arguments.dims[1] <= tiling.value_dim) return;
    arguments.dims[1] -= tiling.value_dim;
    arguments.caches[1].data += int64_t{tiling.value_dim} * tiling.cache_bytes;
    arguments.output += tiling.value_dim;
    if (tiling.gates_each_output()) arguments.gates.data += byte_size(spec.dtype, tiling.value_dim);
  }
}

}  // namespace

Core::Core(const CoreSpec& spec, KernelList& list)
    : spec(spec), schedule_(choose_schedule(spec, list.device)) {
  for (const BuiltinKernel& kernel : kernels(schedule_, spec.dtype))
    kernels_.push_back(list.add(kernel));
}

KernelId Core::kernel_of(const Launch& launch) const {
  const std::vector<const Launch*> all = schedule_.launches();
  return kernels_[std::ranges::find(all, &launch) - all.begin()];
}

Core::Workspace Core::workspace(Carver& carver, int64_t longest) const {
  if (spec.batch_invariant) return invariant_workspace(spec, schedule_, carver);
  const auto floats_of = [](const Launch& launch) {
    return slots_of(launch) * launch.tiling.slot_floats();
  };
  const Launch& decode = decode_for(schedule_, longest);
  const Launch& other = schedule_.paired_decode.value_or(decode);
  Workspace workspace{
      carver.take<float>(decode.tiling.hands_off() ? Area::Scratch : Area::Zeros,
                         std::max(floats_of(decode), floats_of(other))),
      carver.take<uint32_t>(Area::Zeros, std::max(slots_of(decode), slots_of(other))),
      carver.take<device::attention::TileCounter>(Area::Zeros, 1)};
  if (const Launch* prefill = prefill_for(schedule_, longest)) {
    workspace.prefill_sums = carver.take<float>(Area::Scratch, floats_of(*prefill));
    workspace.merge_slots =
        carver.take<device::attention::MergeSlot>(Area::MergeSlots, slots_of(*prefill));
  }
  return workspace;
}

std::string Core::describe(int64_t longest) const {
  const Launch* prefill = prefill_for(schedule_, longest);
  const Launch* paired = paired_decode_for(schedule_, longest);
  const Launch& launch = prefill != nullptr  ? *prefill
                         : paired != nullptr ? *paired
                                             : decode_for(schedule_, longest);
  const Tiling& tiling = launch.tiling;
  const bool widens = tiling.latent > device::attention::Latent::Plain;
  return concat(
      tiling.is_latent()  ? "MLA, "
      : tiling.verifies() ? "verify, "
      : tiling.decodes    ? "decode, "
                          : "prefill, ",
      tiling.on_fp8_cores() ? "FP8 " : "",
      tiling.warpgroups || tiling.verifies() ? "wgmma " : "mma ", tiling.rows(), "x", tiling.keys,
      tiling.tma ? ", TMA, "
      : widens   ? ", widened, "
                 : ", cp.async, ",
      launch.grid.x * launch.grid.y, " blocks", tiling.invariant ? ", batch-invariant" : "",
      tiling.pairs_heads ? ", if KV heads lie side by side" : "");
}

void Core::launch(const AttentionOperands& o, Launches& launches) const {
  const device::attention::Batch batch = batch_of(spec, o);
  if (batch.size == 0) return;
  const Workspace parts = workspace(launches.workspace(), batch.most_tokens);
  Arguments arguments = arguments_for(spec, schedule_, o, batch, parts.decode_sums);
  arguments.arrivals = parts.arrivals;
  arguments.merge_slots = parts.merge_slots;
  arguments.tile_counter = parts.tile_counter;
  arguments.spread_tokens = spread_tokens(spec, schedule_);
  arguments.slots = static_cast<int>(spread_slots(spec, schedule_));
  arguments.segment_totals = parts.segment_totals;
  arguments.status = launches.faults();
  const Launch* paired = paired_decode_for(schedule_, batch.most_tokens);
  const Launch& decode = paired != nullptr && pair_heads(arguments)
                             ? *paired
                             : decode_for(schedule_, batch.most_tokens);
  const Launch* prefill = prefill_for(schedule_, batch.most_tokens);
  const bool may_be_mixed = o.query_starts.is_set() && batch.size > 1;
  if (prefill == nullptr || may_be_mixed) {
    arguments.tile_tokens = schedule_.tile_tokens(decode);
    arguments.decode_tokens = schedule_.decode_tokens;
    // TMA brings all of a tile's queries, wanted or not.
    if (spec.latent)
      arguments.tile_tokens = std::clamp<int>(batch.most_tokens, 1, arguments.tile_tokens);
    arguments.partial_sums = parts.decode_sums;
    launch_one(launches, spec, decode, kernel_of(decode), o, arguments);
    if (const std::optional<Launch>& fold = schedule_.fold)
      launches.add(kernel_of(*fold), pdl_launch({fold->grid.x}, fold->threads), arguments);
  }
  if (prefill != nullptr) {
    arguments.tile_tokens = schedule_.tile_tokens(*prefill);
    arguments.partial_sums = parts.prefill_sums;
    launch_one(launches, spec, *prefill, kernel_of(*prefill), o, arguments);
  }
}

}  // namespace sluice::attention
