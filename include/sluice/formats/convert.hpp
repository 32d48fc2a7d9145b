#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "sluice/formats/checkpoint.hpp"

// Whole-model conversions. Each writes into a folder that is new or empty, and on failure leaves it
// as it was. They work a few megabytes or one expert at a time, whatever the model's size.

namespace sluice {

/// Called often with the bytes done and their total. Throw from it to abandon the work.
using ProgressCallback = std::function<void(int64_t done, int64_t total)>;

struct QuantizeCheckpointOptions {
  WeightFormat format = WeightFormat::NVFP4;
  /// Shell patterns for further layers to leave as they are, such as "*.down_proj".
  std::vector<std::string> ignore{};
  ProgressCallback progress{};
};

struct DequantizeCheckpointOptions {
  DType dtype = DType::BF16;
  ProgressCallback progress{};
};

struct KeptLayer {
  std::string name;
  std::string reason;
};

struct ConversionReport {
  std::vector<std::string> converted;  ///< Layer names.
  std::vector<KeptLayer> kept;         ///< Matrices that quantising left as they were.
  int64_t transposed = 0;              ///< How many converted layers were GPT-2's Conv1D.
  int64_t size_bytes = 0;              ///< Of all tensors written.

  // Only quantising sets the rest.
  double quantized_share = 0;  ///< Of the model's parameters, from 0 to 1.
  /// The convention that was written: "compressed-tensors", "fp8", "mxfp8", "mxfp4" or "modelopt".
  std::string scheme{};
  /// Why transformers cannot load the folder. Empty if it can.
  std::string transformers_obstacle{};
};

/// Writes a plain model with its linear layers and experts quantised. The folder follows
/// compressed-tensors, unless transformers needs another convention to load it rightly or to refuse
/// it.
ConversionReport quantize_checkpoint(const Checkpoint& source, const std::filesystem::path& folder,
                                     const QuantizeCheckpointOptions& options = {});

/// Writes a plain model: each quantised layer becomes NAME.weight, and other tensors are copied.
/// Experts get back the form that they had before quantising.
ConversionReport dequantize_checkpoint(const Checkpoint& source,
                                       const std::filesystem::path& folder,
                                       const DequantizeCheckpointOptions& options = {});

// For loaders that convert in memory, and should agree with those two.

/// What a layer is, if that keeps it from being quantised, such as "router". Otherwise empty.
std::string_view protected_role(std::string_view layer);

/// Layers that engines join, such as Q, K and V, have one group, and share NVFP4's global scale.
std::string fusion_group(std::string_view layer);

/// The layers whose plain weights are [K, N], as GPT-2's. Quantised, they are [N, K] like any
/// other.
std::vector<std::string> conv1d_layers(const Checkpoint& source);

/// A tensor of the plain model that the quantised one stores as a layer for each expert.
struct SplitExperts {
  std::string tensor;
  std::vector<int64_t> shape;
  /// For each expert, the layers whose weights or biases make its slab: gate and up, or one.
  std::vector<std::vector<std::string>> layers;
  bool is_transposed = false;   ///< Slabs are [K, N].
  bool is_interleaved = false;  ///< The layers' rows alternate. Otherwise they are in halves.
  bool is_bias = false;
};

/// Those that dequantize_checkpoint() would stack.
std::vector<SplitExperts> split_experts(const Checkpoint& source);

}  // namespace sluice
