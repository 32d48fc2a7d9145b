#pragma once

#include "formats/conventions.hpp"
#include "formats/plain_layers.hpp"
#include "formats/restacking.hpp"

// transformers only warns of a weight that it lacks or a scale that it drops. So the convention of
// a folder is chosen by what transformers will do with it: load the right values, or raise.

namespace sluice {

enum class WrittenScheme : uint8_t {
  CompressedTensors,
  /// DeepSeek's, with MXFP8 too. Only under it does transformers apply experts' block scales.
  FineGrainedFp8,
  GptOssBlocks,
  /// For what transformers would load wrongly under any other.
  ModelOpt,
};

struct QuantizationPlan {
  WeightFormat format = WeightFormat::NVFP4;
  WrittenScheme scheme = WrittenScheme::CompressedTensors;
  std::vector<PlainLayer> layers{};
  Restacking restacking{};
  bool has_unscaled_experts = false;  ///< Their NVFP4 global scale is 1.
  std::string transformers_obstacle{};
};

/// Throws InvalidArgument if no layer is left to quantise. Reads all experts for NVFP4.
QuantizationPlan plan_quantization(const Conversion& conversion,
                                   const QuantizeCheckpointOptions& options);

/// The names and types of a quantised layer's tensors. For gpt-oss's blocks there is no such layer.
Convention written_convention(const QuantizationPlan& plan);

/// The scheme as its config names it.
std::string_view written_method(const QuantizationPlan& plan);

/// The quantization_config of the folder's config.json.
Json written_settings(const QuantizationPlan& plan);

}  // namespace sluice
