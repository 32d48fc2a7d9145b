#pragma once

#include <array>
#include <string_view>

#include "sluice/formats/matrix.hpp"

namespace sluice {

constexpr std::string_view kModelOpt = "modelopt";
constexpr std::string_view kCompressedTensors = "compressed-tensors";

/// One tensor of a layer, stored as "LAYER.suffix". With no suffix, there is no such tensor.
struct Part {
  std::string_view suffix{};
  DType dtype = DType::U8;
};

/// How one producer stores one format.
struct Convention {
  std::string_view scheme{};
  std::string_view config_name{};  ///< The scheme's own name for the format.
  WeightFormat format = WeightFormat::BF16;
  Part codes{};
  Part scales{};
  Part global_scale{};
  GlobalScaleRule global_scale_rule = GlobalScaleRule::Multiply;
};

inline constexpr auto kPlainConventions = std::to_array<Convention>({
    {.format = WeightFormat::BF16, .codes = {"weight", DType::BF16}},
    {.format = WeightFormat::F16, .codes = {"weight", DType::F16}},
    {.format = WeightFormat::F32, .codes = {"weight", DType::F32}},
});

inline constexpr auto kQuantizedConventions = std::to_array<Convention>({
    {.scheme = kModelOpt,
     .config_name = "NVFP4",
     .format = WeightFormat::NVFP4,
     .codes = {"weight", DType::U8},
     .scales = {"weight_scale", DType::E4M3},
     .global_scale = {"weight_scale_2", DType::F32}},
    {.scheme = kCompressedTensors,
     .config_name = "nvfp4-pack-quantized",
     .format = WeightFormat::NVFP4,
     .codes = {"weight_packed", DType::U8},
     .scales = {"weight_scale", DType::E4M3},
     .global_scale = {"weight_global_scale", DType::F32},
     .global_scale_rule = GlobalScaleRule::Divide},
    {.scheme = kCompressedTensors,
     .config_name = "mxfp4-pack-quantized",
     .format = WeightFormat::MXFP4,
     .codes = {"weight_packed", DType::U8},
     .scales = {"weight_scale", DType::U8}},
});

/// Tensors that may stand beside a quantised weight without changing its values.
inline constexpr auto kCompanionSuffixes =
    std::to_array<std::string_view>({"input_scale", "input_global_scale", "weight_shape"});

/// Endings that only the parts of quantised weights have. One that no convention accounts for means
/// that a weight would be misread.
inline constexpr auto kQuantizedEndings = std::to_array<std::string_view>(
    {"weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv",
     "weight_zero_point", "weight_g_idx", "pre_quant_scale", ".qweight"});

}  // namespace sluice
