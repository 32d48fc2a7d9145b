#pragma once

#include "sluice/ops/moe.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

/// Of the input, the output and all rows between.
inline DType row_type(const MoeSpec& spec) {
  if (spec.dtype) return *spec.dtype;
  for (const BankSpec* bank : {&spec.gate_up, &spec.down}) {
    if (!takes_quantized_input(bank->weight)) return bank->weight.activation;
  }
  return DType::BF16;
}

}  // namespace sluice
