#pragma once

#include "formats/layers.hpp"
#include "sluice/formats/checkpoint.hpp"

namespace sluice {

struct Bank {
  BankInfo info;
  /// Stacked as [E, K, N].
  bool is_transposed = false;
};

using BankTable = std::map<std::string, Bank, std::less<>>;

/// Finds gpt-oss's MXFP4 blocks, plain experts stacked along a third axis, and the layers that are
/// experts 0 to E - 1 of one projection. Throws InvalidFile if blocks do not fit their scales.
BankTable find_banks(const ModelFiles& model, const LayerTable& layers);

/// Whether stacks of these shapes are [E, K, N] or [E, N, K]. Models differ, but only one fits both
/// projections. Nothing if neither does.
std::optional<bool> is_transposed_pair(const std::vector<int64_t>& gate_up,
                                       const std::vector<int64_t>& down);

/// The bank that a layer's name puts it in. Empty if it is no expert.
std::string bank_of(const std::string& layer);

/// The layer that is one expert of a bank that is not stacked.
std::string expert_layer(std::string_view bank, int64_t index);

/// One expert of a bank that is.
MatrixView stacked_expert(const ModelFiles& model, const Bank& bank, int64_t index);

/// Hugging Face's names for gpt-oss's blocks end so. Its plain banks of that name are [E, K, N].
constexpr std::string_view kBlocksSuffix = "_blocks";

/// Throws InvalidFile, naming it, for a tensor beside a quantised layer or bank that is not known
/// to be harmless: it may scale or rotate the inputs, or correct the weight. So too for the scales
/// that AWQ puts on an activation function.
void refuse_stray_tensors(const ModelFiles& model, const LayerTable& layers,
                          const BankTable& banks);

}  // namespace sluice
