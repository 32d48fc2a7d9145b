#pragma once

#include "ops/grouped/bank_gemm.hpp"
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

inline DType inner_type(const MoeSpec& spec) {
  return spec.given_inner_scale ? DType::E4M3 : row_type(spec);
}

/// Whether the plan has to quantise the rows of that bank, which is one of the spec's own.
inline bool quantizes_for(const MoeSpec& spec, const BankSpec& bank) {
  return takes_quantized_input(bank.weight) &&
         !(&bank == &spec.gate_up ? spec.quantized_input : spec.given_inner_scale);
}

/// Who brings together the slots of one expert.
enum class Bucketing {
  None,     ///< With one token each slot is a group.
  InGemms,  ///< Every block of the two GEMMs. They also quantise their own inputs.
  Ahead,    ///< A kernel of its own, as does quantising.
};

struct TokenRange {
  int64_t most_tokens;
  Bucketing bucketing;
  /// A kernel copies each token to the rows of its slots. Otherwise the first GEMM gathers them.
  bool spreads = false;
};

/// A pure function of the spec and the device.
struct MoeSchedule {
  MoeSchedule(const MoeSpec& spec, const DeviceProperties& device);

  /// The index of the range with so many tokens.
  [[nodiscard]] size_t range_of(int64_t tokens) const;

  std::vector<TokenRange> ranges;
  /// For each range its gate/up GEMM, then its down GEMM.
  std::vector<BankGemm> gemms;
};

}  // namespace sluice
