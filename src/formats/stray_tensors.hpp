#pragma once

#include "formats/banks.hpp"

namespace sluice {

/// Whether a tensor "LAYER.suffix" that is no part of a quantised layer's weight is known to leave
/// the meaning of that weight alone, as a bias does.
bool may_accompany_weight(std::string_view suffix);

/// Throws InvalidFile, naming it, for any other tensor beside a quantised layer or bank: it may
/// scale or rotate the inputs, or correct the weight. So too for the scales that AWQ puts on an
/// activation function.
void refuse_stray_tensors(const ModelFiles& model, const LayerTable& layers,
                          const BankTable& banks);

}  // namespace sluice
