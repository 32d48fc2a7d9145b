#pragma once

#include "ops/grouped/bank_gemm.hpp"
#include "sluice/ops/moe.hpp"
#include "sluice/ops/quantize.hpp"

namespace sluice {

/// How the plan quantises the inputs of one of the spec's banks, if it does.
std::optional<QuantizeSpec> rounding_of(const MoeSpec& spec, const BankSpec& bank, int64_t rows);

/// What passes between a layer's steps. A slot is one of a token's choices; the GEMMs have a row
/// for each, sorted by expert.
struct MoeWorkspace {
  /// `one` is a 1 that the GEMMs can read.
  MoeWorkspace(const MoeSpec& spec, Carver& carver, int64_t tokens, const float* one);

  /// The operands of the two GEMMs, with inputs that the plan has not yet quantised.
  [[nodiscard]] GroupedOperands gate_up(const MoeOperands& operands) const;
  [[nodiscard]] GroupedOperands down(const MoeOperands& operands) const;

  /// That GEMM with an input like its own, but with a row for each slot. It lies in `partials`,
  /// which are written only after it has been read. Rows are whole multiples of 16 bytes.
  [[nodiscard]] GroupedOperands with_spread_input(GroupedOperands gate_up) const;

  /// A group for each expert, from the arrays here. With `gathers`, its rows are tokens.
  [[nodiscard]] device::Routes sorted_routes(const MoeOperands& operands,
                                             device::FaultRecord* status, bool gathers) const;

  TensorView ids;  ///< Both only with `routing`.
  TensorView weights;
  TensorView places;   ///< Each slot's row, or -1.
  TensorView sources;  ///< Each row's token.
  TensorView rows;     ///< Of each expert.
  TensorView offsets;
  TensorView inner;
  TensorView partials;
  /// Only for a bank that takes quantised inputs. NVFP4 ones are bf16, with a global scale of 1.
  MatrixView quantized_input;
  MatrixView quantized_inner;
  TensorView unit_scale;  ///< Of rows in e4m3, whose given scale is applied as a global one.
  std::array<unsigned long long*, 2> tickets;  ///< Of the two GEMMs.
};

/// Each step in fp64, rounded where the kernels round. All is on the host, and has been checked.
void moe_reference(const MoeSpec& spec, const MoeOperands& operands, const MoeWorkspace& workspace,
                   device::FaultRecord* status);

}  // namespace sluice
