#pragma once

#include "config.hpp"
#include "settings.hpp"

namespace decoder {

/// The RoPE of a config whose layers all have the same, over the whole head.
Rotary shared_rotary(const Json& json, int64_t head_dim);

/// The same over the share of a head that partial_rotary_factor gives.
Rotary partial_rotary(const Json& json, int64_t head_dim);

/// What YaRN multiplies all of MLA's logits by.
double latent_logit_growth(const Json& json);

/// That of one type of layer, in a config with settings for each type.
Rotary rotary_of_layer_type(const Json& json, const char* type, int64_t head_dim,
                            double default_share);

}  // namespace decoder
