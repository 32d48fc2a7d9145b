#include "ops/moe/checks.hpp"

#include "ops/grouped/checks.hpp"
#include "ops/linear/checks.hpp"
#include "ops/moe/kernels/arguments.cuh"
#include "runtime/operands.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

void require_bank(const char* name, const PackedBank& bank, const BankSpec& spec, Device device) {
  require(bank.spec() == spec, name, ": expected ", spec, ", got ", bank.spec());
  require_device(name, bank.device(), device);
}

void require_input_scale(const char* name, const TensorView& scale, const BankSpec& bank,
                         Device device) {
  if (!scale.is_set()) return;
  require(bank.weight.activation == DType::E2M1, name, ": expected none for ", bank, ", got ",
          scale);
  require_contiguous(name, scale, {DType::F32}, scale.rank() == 0 ? Dims{} : Dims{1}, device);
}

}  // namespace

DType row_type(const MoeSpec& spec) {
  if (spec.dtype) return *spec.dtype;
  for (const BankSpec* bank : {&spec.gate_up, &spec.down}) {
    if (!takes_quantized_input(bank->weight)) return bank->weight.activation;
  }
  return DType::BF16;
}

void validate(const MoeSpec& spec) {
  validate(spec.gate_up);
  validate(spec.down);
  const WeightSpec& first = spec.gate_up.weight;
  const WeightSpec& second = spec.down.weight;
  require(spec.gate_up.matrices <= device::kMaxExperts, "gate_up: expected at most ",
          device::kMaxExperts, " experts, got ", spec.gate_up);
  require(first.gating != Gating::None, "gate_up: expected a bank packed with gating, got ",
          spec.gate_up);
  require(spec.down.matrices == spec.gate_up.matrices && second.n == first.k &&
              second.k == first.n / 2 && second.gating == Gating::None,
          "down: expected ", spec.gate_up.matrices, " x ", Dims{first.k, first.n / 2},
          " with no gating, got ", spec.down);
  const DType type = row_type(spec);
  if (type != DType::BF16 && type != DType::F16) {
    fail(ErrorCode::Unsupported, "dtype: expected bf16 or f16, got ", type);
  }
  for (const auto& [name, weight] : {std::pair{"gate_up", first}, {"down", second}}) {
    require(takes_quantized_input(weight) || weight.activation == type, name,
            ": expected a bank packed for ", type, " or for quantised inputs, got ", weight);
  }
  require(spec.top_k >= 1 && spec.top_k <= 32, "top_k: expected 1 to 32, got ", spec.top_k);
  require_row_capacity("max_tokens", spec.max_tokens, first);
  require_row_capacity("max_tokens * top_k", spec.max_tokens * spec.top_k, first);
  validate(LinearSpec{first, spec.max_tokens, type, spec.gate});
}

void validate(const MoeSpec& spec, Device device, const MoeOperands& operands) {
  const TensorView& input = operands.input;
  const TensorView& output = operands.output;
  const DType type = row_type(spec);
  const int64_t hidden = spec.gate_up.weight.k;
  require(input.dtype == type && input.rank() == 2 && input.shape[1] == hidden, "input: expected ",
          type, "[tokens, ", hidden, "], got ", input);
  require(input.shape[0] <= spec.max_tokens, "input: expected at most ", spec.max_tokens,
          " tokens, got ", input);
  require_rows("input", input, device, kInputAlignment);
  require_short_pitch(input);
  const Dims slots{input.shape[0], spec.top_k};
  require_contiguous("ids", operands.ids, {DType::I32, DType::U32, DType::I64}, slots, device);
  require_contiguous("weights", operands.weights, {DType::F32, DType::BF16, DType::F16}, slots,
                     device);
  require_bank("gate_up", operands.gate_up, spec.gate_up, device);
  require_bank("down", operands.down, spec.down, device);
  require_bank_terms(spec.gate_up, "gate_up_alphas", operands.gate_up_alphas, "gate_up_bias",
                     operands.gate_up_bias, device);
  require_bank_terms(spec.down, "down_alphas", operands.down_alphas, "down_bias",
                     operands.down_bias, device);
  require_input_scale("gate_up_input_scale", operands.gate_up_input_scale, spec.gate_up, device);
  require_input_scale("down_input_scale", operands.down_input_scale, spec.down, device);

  // Only the last kernel writes the output, so it may overlap all that the others read.
  require_tensor("output", output, type, input.shape, device);
  require_writable("output", output);
  require_disjoint("output", output, "ids", operands.ids);
  require_disjoint("output", output, "weights", operands.weights);
  if (const TensorView& residual = operands.residual; residual.is_set()) {
    require_tensor("residual", residual, type, input.shape, device);
    require_same_or_disjoint("output", output, "residual", residual);
  }
}

}  // namespace sluice
