#pragma once

#include <map>

#include "formats/json.hpp"
#include "sluice/formats/checkpoint.hpp"

// Quantised formats hold matrices, so experts that a model stacks in one tensor are written as a
// layer for each, and stacked again by dequantising. This is how the two forms correspond.

namespace sluice {

using TensorShapes = std::map<std::string, std::vector<int64_t>>;

/// A plain tensor with a slab for each expert. A slab holds one matrix [N, K] of each bank.
struct ExpertStack {
  std::string tensor;
  std::vector<int64_t> shape;
  std::vector<std::string> banks;  ///< Gate and up, or one.
  int64_t experts = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool is_transposed = false;   ///< Slabs are [K, N].
  bool is_interleaved = false;  ///< The banks' rows alternate. Otherwise they are in halves.
  bool is_bias = false;         ///< Of the banks' layers, with K = 1.

  [[nodiscard]] Dims slab_shape() const;
  /// The strided view [N, K] of one bank's matrix within a slab.
  [[nodiscard]] TensorView matrix_in(const TensorView& slab, size_t bank) const;
  /// A contiguous copy of one expert's matrix of one bank.
  [[nodiscard]] TensorView read(const Checkpoint& source, int64_t expert, size_t bank) const;
  /// This stack with its banks as one, rows in their stored order.
  [[nodiscard]] ExpertStack undivided() const;
};

/// The stacks, known by their usual names, among the plain tensors of a model with this config.
std::vector<ExpertStack> find_expert_stacks(const TensorShapes& tensors, const Json& config);

/// The shapes of a checkpoint's bf16, f16 and f32 tensors.
TensorShapes plain_tensor_shapes(const Checkpoint& source);

/// The stacks that transformers keeps in memory for experts that are stored as a layer for each.
/// None for a model type of which that is not known.
std::vector<ExpertStack> stacks_in_transformers(const Checkpoint& source, const Json& config);

}  // namespace sluice
