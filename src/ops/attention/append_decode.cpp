#include "ops/attention/append_decode.hpp"

#include <bit>

#include "ops/attention/arguments.hpp"
#include "ops/attention/batch.hpp"
#include "ops/cache/writer.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::attention {
namespace {

using device::attention::kAppendKeys;

/// Half of an SM's shared memory holds so many bytes of tiles, beside all else.
constexpr int kAppendTileBytes = 96 << 10;
/// For a lane of each of an SM's schedulers. They leave room for the GEMM before and the one after.
constexpr int kAppendRegisters = 224;

/// Past so many for a block, stream-K gains more from all SMs than it loses by a second launch.
constexpr int64_t kMostBlockBytes = 320 << 10;
/// Fewer do not repay a merge.
constexpr int64_t kLeastBlockKeys = 128;

std::optional<Tiling> append_tiling(const AttentionSpec& spec) {
  Tiling tiling = plain_tiling(spec, true);
  if (!tiling.tma || tiling.cache_bytes != 2 || tiling.head_dim != tiling.value_dim ||
      tiling.head_dim > 256 || tiling.tree || tiling.invariant)
    return {};
  tiling.decodes = true;
  tiling.box_keys = kAppendKeys;
  tiling.warps_keys = tiling.head_dim <= 128 ? 12 : 6;
  tiling.keys = tiling.warps_keys * kAppendKeys;
  tiling.query_stages = 1;
  tiling.stages = kAppendTileBytes / tiling.stage_bytes();
  return tiling;
}

/// The pack's queries, the key and the value are spread over as many of a block's lanes as can be.
device::cache::Pairing spread_pairing(const CacheWriteSpec& spec, const Tiling& tiling, int pack) {
  device::cache::Pairing pairing = pairing_of(spec);
  pairing.most_lanes = std::min<int>(
      std::bit_floor<unsigned>(tiling.consumer_threads() / (pack + 2)), device::kWarpSize);
  pairing.most_run = std::min(pairing.head_dim / 2 / pairing.most_lanes, 8);
  return pairing;
}

int rows_of(const device::attention::Batch& batch) {
  return std::max(batch.size, static_cast<int>(batch.tokens));
}

}  // namespace

std::optional<AppendDecode> AppendDecode::if_possible(const AttentionSpec& spec,
                                                      const CacheWriteSpec& write,
                                                      KernelList& kernels) {
  const std::optional<Tiling> tiling = append_tiling(spec);
  if (!tiling || kernels.device.compute_capability != 90 || spec.portable || write.norms_span_heads)
    return {};
  AppendDecode decode(spec, *tiling, kernels.device.multiprocessors);
  const int pack = decode.schedule_.pack;
  const std::string name = concat("sluice_append_decode_", tiling->head_dim);
  decode.kernel_ = kernels.add(
      {name,
       concat("#include \"ops/attention/kernels/append_decode.cuh\"\n"
              "namespace sluice::device::attention {\nconstexpr Tiling kTiling",
              initializer(*tiling), ";\nextern \"C\" __global__ __maxnreg__(",
              kAppendRegisters / device::divide_up(tiling->warps_keys, 4) / 8 * 8, ")\nvoid ", name,
              "(const __grid_constant__ AppendArguments arguments) {\n  AppendDecode<kTiling, ",
              element_type(spec.dtype), ", ", pack, ", ",
              sluice::initializer(spread_pairing(write, *tiling, pack)), ", ",
              write.normalizes_values, ">(arguments).run();\n}\n}\n")});
  return decode;
}

AppendDecode::AppendDecode(const AttentionSpec& spec, const Tiling& tiling, int sms)
    : spec_(spec), sms_(sms) {
  const int group = static_cast<int>(spec.query_heads / spec.kv_heads);
  // With more wide heads, their norms and RoPE would spill.
  const int most = device::attention::kMostAppendPack / device::divide_up(tiling.head_dim, 128);
  schedule_.packs_per_group = device::divide_up(group, most);
  schedule_.pack = device::divide_up(group, schedule_.packs_per_group);
  schedule_.decode.tiling = tiling;
}

int64_t AppendDecode::most_keys(int rows) const {
  return most_blocks(rows) * kMostBlockBytes / (4 * spec_.head_dim);
}

int AppendDecode::most_blocks(int rows) const {
  return std::clamp<int>(std::bit_floor<unsigned>(sms_ / (rows * packs())), 1,
                         device::attention::kMostAppendCluster);
}

int64_t AppendDecode::keys_seen(const device::attention::Batch& batch) const {
  return std::min<int64_t>(
      {batch.most_keys, batch.behind + 1, spec_.chunk > 0 ? spec_.chunk : kMostContext});
}

bool AppendDecode::takes(const AttentionOperands& operands) const {
  const device::attention::Batch batch = batch_of(spec_, operands);
  return batch.most_tokens == 1 && batch.size > 0 && operands.key.shape[0] > 0 &&
         rows_of(batch) <= device::attention::kMostAppended &&
         keys_seen(batch) <= most_keys(rows_of(batch));
}

void AppendDecode::launch(const AttentionOperands& operands,
                          const device::cache::WriteArguments& write, Launches& launches) const {
  const Tiling& tiling = schedule_.decode.tiling;
  const device::attention::Batch batch = batch_of(spec_, operands);
  const auto wanted = std::bit_ceil<unsigned>(ceil_div(keys_seen(batch), kLeastBlockKeys));
  device::attention::AppendArguments arguments{
      arguments_for(spec_, schedule_, operands, batch, nullptr), write,
      std::min<int>(wanted, most_blocks(rows_of(batch)))};
  arguments.attention.tile_tokens = 1;
  arguments.attention.status = launches.faults();
  encode_cache_maps(arguments.attention, spec_, tiling);
  launches.add(
      kernel_,
      pdl_launch({int64_t{packs()} * arguments.cluster, rows_of(batch)}, tiling.consumer_threads(),
                 device::attention::append_shared_bytes(tiling, schedule_.pack), arguments.cluster),
      arguments);
}

}  // namespace sluice::attention
