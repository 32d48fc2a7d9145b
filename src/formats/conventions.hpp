#pragma once

#include <array>
#include <string_view>

#include "sluice/formats/matrix.hpp"

namespace sluice {

constexpr std::string_view kModelOpt = "modelopt";
constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr std::string_view kFp8 = "fp8";
constexpr std::string_view kAwq = "awq";
constexpr std::string_view kGptq = "gptq";
/// gpt-oss. Only its expert banks are quantised, so it has no Convention.
constexpr std::string_view kMxfp4 = "mxfp4";
/// Methods that store the conventions of other schemes.
constexpr std::string_view kMxfp8 = "mxfp8";
constexpr std::string_view kAutoRound = "auto-round";

/// One tensor of a layer, stored as "LAYER.suffix". With no suffix, there is no such tensor.
struct Part {
  std::string_view suffix{};
  DType dtype = DType::U8;  ///< For scales, f32 stands for bf16 and f16 too.
  bool optional = false;

  bool operator==(const Part&) const = default;
};

/// How one producer stores one format. A config narrows a copy of it.
struct Convention {
  static constexpr int64_t kWholeRow = -1;

  std::string_view scheme{};
  std::string_view config_name{};  ///< The scheme's own name for the format.
  WeightFormat format = WeightFormat::BF16;
  Part codes{};
  Part scales{};
  Part global_scale{};
  GlobalScaleRule global_scale_rule = GlobalScaleRule::Multiply;
  Part zeros{};
  Part group_index{};
  Int4Layout int4_layout = Int4Layout::CompressedTensors;
  int64_t group_size = 0;  ///< 0 where no config gives it.
  bool symmetric = false;  ///< A GPTQ config says that every zero is 8.

  [[nodiscard]] std::array<Part, 5> parts() const {
    return {codes, scales, global_scale, zeros, group_index};
  }
  bool operator==(const Convention&) const = default;
};

inline constexpr auto kPlainConventions = std::to_array<Convention>({
    {.format = WeightFormat::BF16, .codes = {"weight", DType::BF16}},
    {.format = WeightFormat::F16, .codes = {"weight", DType::F16}},
    {.format = WeightFormat::F32, .codes = {"weight", DType::F32}},
});

constexpr Convention e4m3_convention(std::string_view scheme, std::string_view config_name,
                                     WeightFormat format, Part scales) {
  return {scheme, config_name, format, {"weight", DType::E4M3}, scales};
}

constexpr Convention qweight_convention(std::string_view scheme, std::string_view config_name,
                                        Int4Layout layout) {
  return {.scheme = scheme,
          .config_name = config_name,
          .format = WeightFormat::INT4,
          .codes = {"qweight", DType::I32},
          .scales = {"scales", DType::F32},
          .zeros = {"qzeros", DType::I32},
          .group_index = scheme == kGptq ? Part{"g_idx", DType::I32, true} : Part{},
          .int4_layout = layout};
}

constexpr Part kFloatScales = {"weight_scale", DType::F32};
constexpr Part kByteScales = {"weight_scale", DType::U8};
/// A factor too, despite its name.
constexpr Part kInverseScales = {"weight_scale_inv", DType::F32};
constexpr Part kInverseByteScales = {"weight_scale_inv", DType::U8};

inline constexpr auto kQuantizedConventions = std::to_array<Convention>({
    e4m3_convention(kFp8, "tensor", WeightFormat::FP8, kFloatScales),
    e4m3_convention(kFp8, "block", WeightFormat::FP8Block, kInverseScales),
    e4m3_convention(kFp8, "block", WeightFormat::FP8Block, {"scale", DType::F32}),
    e4m3_convention(kFp8, "tensor", WeightFormat::FP8, kInverseScales),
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
     .scales = kByteScales},
    e4m3_convention(kCompressedTensors, "float-quantized", WeightFormat::FP8, kFloatScales),
    e4m3_convention(kCompressedTensors, "float-quantized", WeightFormat::FP8Block, kFloatScales),
    e4m3_convention(kCompressedTensors, "mxfp8-quantized", WeightFormat::MXFP8, kByteScales),
    {.scheme = kCompressedTensors,
     .config_name = "pack-quantized",
     .format = WeightFormat::INT4,
     .codes = {"weight_packed", DType::I32},
     .scales = kFloatScales,
     .zeros = {"weight_zero_point", DType::I32, true},
     .group_index = {"weight_g_idx", DType::I32, true}},
    e4m3_convention(kModelOpt, "FP8", WeightFormat::FP8, kFloatScales),
    e4m3_convention(kModelOpt, "FP8_PB_WO", WeightFormat::FP8Block, kFloatScales),
    e4m3_convention(kModelOpt, "MXFP8", WeightFormat::MXFP8, kByteScales),
    qweight_convention(kAwq, "gemm", Int4Layout::AWQ),
    qweight_convention(kGptq, "gptq", Int4Layout::GPTQ),
    qweight_convention(kGptq, "gptq_v2", Int4Layout::GPTQv2),
    // Rarer forms come last, since a file with no config is given the first scheme that fits.
    e4m3_convention(kFp8, "block", WeightFormat::FP8Block, kFloatScales),
    e4m3_convention(kFp8, "mxfp8", WeightFormat::MXFP8, kInverseByteScales),
    e4m3_convention(kFp8, "mxfp8", WeightFormat::MXFP8, kByteScales),
    e4m3_convention(kFp8, "mxfp8", WeightFormat::MXFP8, {"scale", DType::U8}),
    e4m3_convention(kModelOpt, "FP8_PB_WO", WeightFormat::FP8Block, kInverseScales),
    e4m3_convention(kModelOpt, "MXFP8", WeightFormat::MXFP8, kInverseByteScales),
    {.scheme = kModelOpt,
     .config_name = "MXFP4",
     .format = WeightFormat::MXFP4,
     .codes = {"weight", DType::U8},
     .scales = kByteScales},
});

/// Tensors that hold the scale of a layer's activations. Only the last is a divisor.
inline constexpr auto kActivationScaleSuffixes = std::to_array<std::string_view>(
    {"input_scale", "activation_scale", "act_scale", "input_global_scale"});
/// The zero point of a layer's activations.
constexpr std::string_view kActivationZeroSuffix = "input_zero_point";

/// N and K, which packed INT4 codes give only up to padding.
constexpr std::string_view kShapeSuffix = "weight_shape";

/// Endings that only the parts of quantised weights have. One that no convention accounts for means
/// that a weight would be misread.
inline constexpr auto kQuantizedEndings = std::to_array<std::string_view>(
    {"weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale", "_scale_inv",
     "weight_zero_point", "weight_g_idx", "pre_quant_scale", ".qweight", ".qzeros", ".g_idx"});

}  // namespace sluice
