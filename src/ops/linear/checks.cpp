#include "ops/linear/checks.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "formats/matrix_parts.hpp"
#include "ops/rms_norm/kernels/arguments.cuh"
#include "runtime/operands.hpp"
#include "weights/pack/weight_spec.hpp"
#include "weights/stored/checks.hpp"

namespace sluice {
namespace {

void validate_plain_input(const WeightSpec& weight, Device device, const TensorView& input,
                          const MatrixView& quantized_input) {
  require(!quantized_input.codes.is_set(), "quantized_input: expected none for ", weight,
          ", got one; pack the weight for e4m3 or e2m1 activations");
  require(input.dtype == weight.activation && input.rank() == 2 && input.shape[1] == weight.k,
          "input: expected ", weight.activation, "[M, ", weight.k, "], got ", input);
  require_rows("input", input, device, kInputAlignment);
}

/// Those that the product reads itself.
void validate_fp8_scales(const MatrixView& input) {
  const TensorView& scales = input.scales;
  require(scales.dtype == DType::F32, "quantized_input.scales: expected f32, got ", scales);
  require(reinterpret_cast<uintptr_t>(scales.data) % 4 == 0,
          "quantized_input.scales: expected an address that is a multiple of 4, got ", scales.data);
  require(input.format == WeightFormat::FP8 || scales.shape[0] == input.n(),
          "quantized_input.scales: expected a row for each of the ", input.n(), " rows, got ",
          scales);
}

void validate_quantized_input(const WeightSpec& weight, Device device, const TensorView& plain,
                              const MatrixView& input) {
  require(!plain.is_set() && input.codes.is_set(), "input: expected quantized_input alone for ",
          weight, ", got ", plain);
  require_matrix("quantized_input", input, weight.format, device);
  require(input.k() == weight.k, "quantized_input: expected ", weight.format, "[M, ", weight.k,
          "], got ", input.format, Dims{input.n(), input.k()});
  require_rows("quantized_input.codes", input.codes, device,
               is_microscaled(input.format) ? 1 : kInputAlignment);
  if (!is_microscaled(input.format)) validate_fp8_scales(input);

  const TensorView& global = input.global_scale;
  if (!global.is_set()) return;
  require(input.format == WeightFormat::NVFP4, "quantized_input.global_scale: expected none for ",
          input.format, ", got ", global);
  if (global.device.is_host()) return;
  require(reinterpret_cast<uintptr_t>(global.data) % 4 == 0,
          "quantized_input.global_scale: expected an address that is a multiple of 4, got ",
          global.data);
}

void validate_norm(const LinearSpec& spec, Device device, const LinearOperands& operands) {
  const TensorView& weight = operands.norm_weight;
  const TensorView& rows = operands.normalized;
  if (!spec.normalizes) {
    require(!weight.is_set() && !rows.is_set(), weight.is_set() ? "norm_weight" : "normalized",
            ": expected none, as the spec does not normalize, got ",
            weight.is_set() ? weight : rows);
    return;
  }
  require(operands.norm_epsilon >= 0 && std::isfinite(operands.norm_epsilon),
          "norm_epsilon: expected a finite number from 0 up, got ", operands.norm_epsilon);
  require(std::isfinite(operands.norm_offset), "norm_offset: expected a finite number, got ",
          operands.norm_offset);
  const TensorView& input = operands.input;
  if (weight.is_set()) {
    require_tensor("norm_weight", weight, input.dtype, {spec.weight.k}, device);
    require_disjoint("output", operands.output, "norm_weight", weight);
  }
  if (!rows.is_set()) return;
  require_tensor("normalized", rows, input.dtype, input.shape, device);
  require_rows("normalized", rows, device, kInputAlignment);
  require_writable("normalized", rows);
  for (const auto& [name, other] : {std::pair{"input", &input},
                                    {"norm_weight", &weight},
                                    {"bias", &operands.bias},
                                    {"residual", &operands.residual},
                                    {"output", &operands.output}}) {
    if (other->is_set()) require_disjoint("normalized", rows, name, *other);
  }
}

}  // namespace

void validate_input(const WeightSpec& weight, Device device, const TensorView& input,
                    const MatrixView& quantized_input) {
  (takes_quantized_input(weight) ? validate_quantized_input : validate_plain_input)(
      weight, device, input, quantized_input);
}

DType output_type(const LinearSpec& spec) {
  return spec.output.value_or(takes_quantized_input(spec.weight) ? DType::BF16
                                                                 : spec.weight.activation);
}

void validate(const LinearSpec& spec) {
  validate(spec.weight);
  require(spec.max_rows >= 1 && spec.max_rows <= kMaxExtent, "max_rows: expected 1 to 2^30, got ",
          spec.max_rows);
  require(spec.max_rows * spec.weight.n <= int64_t{1} << 40,
          "max_rows: expected at most 2^40 outputs, got ", spec.max_rows, " x ", spec.weight.n);
  const DType input = spec.weight.activation;
  const DType output = output_type(spec);
  if (takes_quantized_input(spec.weight) ? !is_plain_dtype(output)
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
  if (!spec.gate) return;
  require(spec.weight.gating != Gating::None, "gate: expected a weight packed with gating, got ",
          spec.weight);
  require(spec.gate->function <= GateFunction::ClampedSwiGLU,
          "gate: expected a GateFunction, got the value ", static_cast<int>(spec.gate->function));
  require(spec.gate->limit > 0, "gate: expected a limit above 0, got ", spec.gate->limit);
}

void validate(const LinearSpec& spec, Device device, const LinearOperands& operands) {
  const WeightSpec& shape = spec.weight;
  require(operands.weight.spec() == shape, "weight: expected ", shape, ", got ",
          operands.weight.spec());
  require_device("weight", operands.weight.device(), device);
  validate_input(shape, device, operands.input, operands.quantized_input);
  const TensorView& input = input_rows(operands);
  require(input.shape[0] <= spec.max_rows, "input: expected at most ", spec.max_rows, " rows, got ",
          input);

  const DType type = output_type(spec);
  const Dims size{input.shape[0], shape.gating == Gating::None ? shape.n : shape.n / 2};
  const auto require_like_output = [&](const char* operand, const TensorView& view) {
    require(view.dtype == type && view.shape == size, operand, ": expected ", type, size, ", got ",
            view);
    require_rows(operand, view, device, byte_size(type, 1));
  };
  const TensorView& output = operands.output;
  require_like_output("output", output);
  require_writable("output", output);
  if (operands.input.is_set()) require_disjoint("output", output, "input", operands.input);
  for_each_part(operands.quantized_input, [&](const char*, const TensorView& part) {
    require_disjoint("output", output, "quantized_input", part);
  });

  if (const TensorView& residual = operands.residual; residual.is_set()) {
    require_like_output("residual", residual);
    require_same_or_disjoint("output", output, "residual", residual);
  }
  if (const TensorView& bias = operands.bias; bias.is_set()) {
    require(is_plain_dtype(bias.dtype) && bias.rank() == 1 && bias.shape[0] == shape.n,
            "bias: expected bf16, f16 or f32[", shape.n, "], got ", bias);
    require_rows("bias", bias, device, byte_size(bias.dtype, 1));
    require_disjoint("output", output, "bias", bias);
  }
  validate_norm(spec, device, operands);
}

}  // namespace sluice
