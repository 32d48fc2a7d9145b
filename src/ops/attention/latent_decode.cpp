#include "ops/attention/latent_decode.hpp"

#include "gemm/cost_model.hpp"
#include "ops/attention/arguments.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/kernels/latent_arguments.cuh"
#include "weights/dequantizer.hpp"

namespace sluice::attention {
namespace {

using device::attention::kAppendKeys;
using device::attention::kLatentPack;
using device::attention::kMostLatentTiles;

}  // namespace

std::optional<LatentDecode> LatentDecode::if_possible(const CoreSpec& spec, KernelList& kernels) {
  const Tiling wide = choose_schedule(spec, kernels.device).decode.tiling;
  if (!wide.tma || wide.value_dim != 512 || wide.tree || wide.invariant) return {};
  const Tiling tiling{.head_dim = wide.head_dim,
                      .value_dim = wide.value_dim,
                      .box_keys = kAppendKeys,
                      .decodes = true,
                      .tma = true,
                      .keys = kAppendKeys,
                      .stages = kMostLatentTiles,
                      .query_stages = 1,
                      .latent = wide.latent};
  LatentDecode decode(spec, tiling, kernels.device);
  if (decode.cluster_sizes_.empty()) return {};
  decode.kernel_ = kernels.add(entry_kernel(
      concat("mla_cluster_", tiling.head_dim), "ops/attention/kernels/latent_decode.cuh",
      "attention::LatentDecodeArguments", concat(tiling.chunks(0) * device::kWarpSize),
      concat("using namespace attention;\n  LatentDecode<attention::Tiling", initializer(tiling),
             ", ", element_type(spec.dtype), ">(arguments).run()")));
  return decode;
}

LatentDecode::LatentDecode(const CoreSpec& spec, const Tiling& tiling,
                           const DeviceProperties& device)
    : spec_(spec) {
  const int heads = static_cast<int>(spec.query_heads);
  schedule_.packs_per_group = device::divide_up(heads, kLatentPack);
  schedule_.pack = device::divide_up(heads, schedule_.packs_per_group);
  schedule_.decode.tiling = tiling;
  for (int size = gemm::most_cluster_blocks(device); size >= 4; size /= 2) {
    const int sequences = gemm::usable_sms(size, device) / size / schedule_.packs_per_group;
    while (std::ssize(cluster_sizes_) < sequences) cluster_sizes_.push_back(size);
  }
}

int64_t LatentDecode::most_keys(int sequences) const {
  if (sequences == 0 || sequences > std::ssize(cluster_sizes_)) return 0;
  return int64_t{cluster_sizes_[sequences - 1]} * kMostLatentTiles * kAppendKeys;
}

bool LatentDecode::takes(const AttentionOperands& operands) const {
  const device::attention::Batch batch = batch_of(spec_, operands);
  return batch.most_tokens == 1 && operands.key.shape[0] > 0 && batch.most_keys > 0 &&
         batch.most_keys <= most_keys(batch.size);
}

void LatentDecode::launch(const AttentionOperands& operands, Launches& launches) const {
  const Tiling& tiling = schedule_.decode.tiling;
  const device::attention::Batch batch = batch_of(spec_, operands);
  const int cluster = cluster_sizes_[batch.size - 1];
  device::attention::LatentDecodeArguments arguments{
      arguments_for(spec_, schedule_, operands, batch, nullptr), cluster};
  arguments.attention.tile_tokens = 1;
  arguments.attention.status = launches.faults();
  encode_cache_maps(arguments.attention, spec_, tiling);
  const int tiles = device::divide_up(static_cast<int>(batch.most_keys), cluster * kAppendKeys);
  launches.add(
      kernel_,
      pdl_launch({int64_t{schedule_.packs_per_group} * cluster, batch.size},
                 int64_t{tiling.chunks(0)} * device::kWarpSize,
                 device::attention::kLatentScratchBytes + tiles * tiling.tile_bytes(0), cluster),
      arguments);
}

}  // namespace sluice::attention
