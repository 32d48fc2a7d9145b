#pragma once

#include "formats/conversion.hpp"
#include "formats/expert_stacks.hpp"

// Steps of a conversion that move plain values between a stack and a layer for each expert.

namespace sluice {

void plan_split(Conversion& conversion, const ExpertStack& stack);

/// Quantised layers are dequantised, and the stack then has `dtype`. Throws if a layer is missing
/// or does not fit. Returns the layers that it takes up.
std::vector<std::string> plan_join(Conversion& conversion, const ExpertStack& stack, DType dtype);

/// The stacks that quantising made into layers, and those that it made of layers.
struct Restacking {
  std::vector<ExpertStack> split;
  std::vector<ExpertStack> joined;
};

/// Notes them in the config to write, for dequantising to undo.
void record_restacking(Json& config, const Restacking& restacking);

/// Removes that note from the config and returns what it says. With none, experts count as split if
/// transformers takes the plain model's only as stacks.
Restacking take_restacking(const Checkpoint& source, Json& config);

}  // namespace sluice
