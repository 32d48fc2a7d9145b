#include "ops/attention/latent_cache.hpp"

#include <cmath>

#include "formats/host_matrix.hpp"

namespace sluice::attention {

using device::attention::kBlockedLatents;
using device::attention::kBlockedRotaryOffset;
using device::attention::kScaleBlock;

void LatentCache::check() const {
  require(latent_dim >= 8 && latent_dim <= 512 && latent_dim % 8 == 0,
          "latent_dim: expected a multiple of 8 up to 512, got ", latent_dim);
  require(rotary_dim >= 0 && rotary_dim <= 64 && rotary_dim % 8 == 0,
          "rotary_dim: expected a multiple of 8 from 0 to 64, got ", rotary_dim);
  require(dtype == DType::BF16 || dtype == DType::F16, "dtype: expected bf16 or f16, got ", dtype);
  require(stored == dtype || stored == DType::E4M3 || stored == DType::U8, "cache: expected ",
          dtype, ", e4m3 or u8, got ", stored);
  require(stored != DType::U8 ||
              (dtype == DType::BF16 && latent_dim == kBlockedLatents && rotary_dim % 64 == 0),
          "cache: expected u8 only for bf16, a latent_dim of 512 and a rotary_dim of 64 or 0, got ",
          dtype, ", ", latent_dim, " and ", rotary_dim);
}

Symbols LatentCache::symbols(std::initializer_list<Symbol> more) const {
  const int64_t both = latent_dim + rotary_dim;
  Symbols all{{"dtype", dtype},
              {"cache", stored},
              {"latent_dim", latent_dim},
              {"rotary_dim", rotary_dim},
              {"both_dims", both},
              {"cache_width", stored == DType::U8 ? kBlockedRotaryOffset + 2 * rotary_dim : both}};
  all.insert(all.end(), more);
  return all;
}

void LatentCache::require_scale(float cache_scale) const {
  require(cache_scale == 1 || stored == DType::E4M3, "cache_scale: expected 1 for a cache of ",
          stored, ", got ", cache_scale);
}

device::attention::Latent LatentCache::kind() const {
  using enum device::attention::Latent;
  return stored == DType::U8 ? FP8Blocks : stored == DType::E4M3 ? FP8 : Plain;
}

bool decode_latent(DType stored, const void* token, std::span<double> values) {
  if (stored != DType::U8) {
    decode(stored, token, values);
    return true;
  }
  const auto* bytes = static_cast<const uint8_t*>(token);
  decode(DType::E4M3, bytes, values.first(kBlockedLatents));
  decode(DType::BF16, bytes + kBlockedRotaryOffset, values.subspan(kBlockedLatents));
  bool has_powers = true;
  for (size_t block = 0; block < kBlockedLatents / kScaleBlock; ++block) {
    const float scale = read_float(DType::F32, bytes + kBlockedLatents + 4 * block);
    for (double& value : values.subspan(block * kScaleBlock, kScaleBlock)) value *= scale;
    int exponent = 0;
    has_powers &= std::frexp(scale, &exponent) == 0.5F;
  }
  return has_powers;
}

}  // namespace sluice::attention
