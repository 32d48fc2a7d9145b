#include "shares.hpp"

#include <numeric>

namespace decoder {

sluice::Range rows_of_heads(int64_t heads, int64_t width, const sluice::Shard& shard) {
  const int64_t first = shard.rank * heads / shard.ranks;
  return {first * width, (first + std::max<int64_t>(heads / shard.ranks, 1)) * width};
}

sluice::Range inner_channels(const sluice::MatrixView& up, const sluice::MatrixView& down,
                             sluice::Shard shard) {
  constexpr auto kBlocks = sluice::WeightFormat::FP8Block;
  shard.multiple = up.format == kBlocks || down.format == kBlocks ? 128 : 32;
  if (down.group_size > 0 && down.group_size < down.k())
    shard.multiple = std::lcm(shard.multiple, down.group_size);
  return shard_range(down.k(), shard);
}

Config config_of_one_rank(Config config, int ranks) {
  const auto divide = [&](const char* what, int64_t& heads, bool may_repeat) {
    if (heads % ranks != 0 && (!may_repeat || ranks % heads != 0)) {
      throw std::runtime_error(
          "--ranks: expected a divisor " + std::string(may_repeat ? "or a multiple " : "") +
          "of the " + std::to_string(heads) + " " + what + ", got " + std::to_string(ranks));
    }
    heads = std::max<int64_t>(heads / ranks, 1);
  };
  divide("query heads", config.query_heads, false);
  for (LayerConfig& layer : config.layers) {
    if (layer.mixing == Mixing::Attention) divide("KV heads", layer.kv_heads, true);
  }
  return config;
}

}  // namespace decoder
