#include "ops/linear/spec.hpp"

#include "core/fail.hpp"
#include "formats/matrix_parts.hpp"
#include "ops/rms_norm/kernels/arguments.cuh"
#include "runtime/operands.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

Symbols gemm_symbols(const LinearSpec& spec) {
  const WeightSpec& weight = spec.weight;
  return {{"activation", weight.activation},
          {"a quantised activation", takes_quantized_input(weight)},
          {"format", input_format(weight)},
          {"output", output_type(spec)},
          {"an e4m3 output", output_type(spec) == DType::E4M3},
          {"n", weight.n},
          {"k", weight.k},
          {"width", weight.gating == Gating::None ? weight.n : weight.n / 2}};
}

void check_quantized_input(const MatrixView& input, int64_t alignment) {
  if (!input.codes.is_set()) return;
  const bool has_f32_scales = !is_microscaled(input.format);
  require_rows("quantized_input.codes", input.codes, input.codes.device,
               has_f32_scales ? kInputAlignment : alignment);
  const auto require_aligned = [](const char* part, const TensorView& view) {
    require(reinterpret_cast<uintptr_t>(view.data) % 4 == 0, "quantized_input.", part,
            ": expected an address that is a multiple of 4, got ", view.data);
  };
  if (const TensorView& scales = input.scales; has_f32_scales) {
    require(scales.dtype == DType::F32, "quantized_input.scales: expected f32, got ", scales);
    require_aligned("scales", scales);
    require(input.format == WeightFormat::FP8 || scales.shape[0] == input.n(),
            "quantized_input.scales: expected a row for each of the ", input.n(), " rows, got ",
            scales);
  }
  const TensorView& global = input.global_scale;
  require(!global.is_set() || input.format == WeightFormat::NVFP4,
          "quantized_input.global_scale: expected none for ", input.format, ", got ", global);
  if (!global.device.is_host()) require_aligned("global_scale", global);
}

void check_output_scale(const char* operand, std::optional<float> scale, DType output) {
  const bool quantizes = output == DType::E4M3;
  require(scale.has_value() == quantizes, operand, ": expected ",
          quantizes ? "one for an e4m3 output, got none" : "none without an e4m3 output, got one");
}

DType output_type(const LinearSpec& spec) {
  return spec.output.value_or(takes_quantized_input(spec.weight) ? DType::BF16
                                                                 : spec.weight.activation);
}

void validate(const LinearSpec& spec) {
  validate(spec.weight);
  require_count("max_rows", spec.max_rows, 30);
  require(spec.max_rows * spec.weight.n <= int64_t{1} << 40,
          "max_rows: expected at most 2^40 outputs, got ", spec.max_rows, " x ", spec.weight.n);
  const DType input = spec.weight.activation;
  const DType output = output_type(spec);
  if (output == DType::E4M3) {
    require(spec.weight.gating != Gating::None || spec.gate,
            "output: expected e4m3 only after a gate, got it for ", spec.weight);
  } else if (takes_quantized_input(spec.weight) ? !is_plain_dtype(output)
                                                : output != input && output != DType::F32) {
    fail(ErrorCode::Unsupported, "output: expected ",
         takes_quantized_input(spec.weight) ? "bf16, f16 or "
         : input == DType::F32              ? ""
                                            : concat(input, " or "),
         "f32, got ", output);
  }
  require(!spec.normalizes || input == DType::BF16 || input == DType::F16,
          "normalizes: expected a weight that takes bf16 or f16, got ", spec.weight);
  require(!spec.normalizes || spec.weight.k <= device::kMostNormWidth,
          "normalizes: expected a K of at most ", device::kMostNormWidth, ", got ", spec.weight);
  require_epilogue(spec.weight.gating, spec.gate.value_or(Gate{}), spec.soft_cap);
  require(!spec.gate || spec.gate->function == GateFunction::ReLU2 ||
              spec.weight.gating != Gating::None,
          "gate: expected a weight packed with gating, got ", spec.weight);
}

void require_epilogue(Gating gating, const Gate& gate, float soft_cap) {
  require(gate.function <= GateFunction::ReLU2, "gate: expected a GateFunction, got the value ",
          static_cast<int>(gate.function));
  require(gate.limit > 0, "gate: expected a limit above 0, got ", gate.limit);
  const bool is_relu2 = gate.function == GateFunction::ReLU2;
  require(!is_relu2 || gating == Gating::None,
          "gate: expected a function of two values for a weight packed with gating, got ReLU2");
  if (soft_cap == 0) return;
  require(soft_cap >= kScaleRange.least && soft_cap <= kScaleRange.most, "soft_cap: expected ",
          kScaleRange.text, ", got ", soft_cap);
  require(!is_relu2 && gating == Gating::None, "soft_cap: expected 0 beside gating or a gate, got ",
          soft_cap);
}

}  // namespace sluice
