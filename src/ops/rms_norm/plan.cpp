#include <cmath>

#include "formats/matrix_parts.hpp"
#include "ops/quantize/output.hpp"
#include "ops/rms_norm/kernels/arguments.cuh"
#include "ops/rms_norm/rms_norm.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::RmsNormState {
  Stream stream;
  RmsNormSpec spec;
  CUfunction kernel;  ///< Null on the host context.
  Status status;
};

namespace {

const RmsNormSpec& validated(const RmsNormSpec& spec) {
  require(spec.k >= 1 && spec.k <= device::kMostNormWidth, "k: expected 1 to ",
          device::kMostNormWidth, ", got ", spec.k);
  require(spec.max_rows >= 1 && spec.max_rows <= kMaxExtent, "max_rows: expected 1 to 2^30, got ",
          spec.max_rows);
  require(is_plain_dtype(spec.dtype), "dtype: expected bf16, f16 or f32, got ", spec.dtype);
  const DType weight = spec.weight.value_or(spec.dtype);
  require(is_plain_dtype(weight), "weight: expected bf16, f16 or f32, got ", weight);
  if (spec.format) {
    require(spec.span != ScaleSpan::Block, "span: expected Row or Tensor, got Block");
    validate(quantizer_of(spec));
  } else {
    require(spec.span == ScaleSpan::Row && !spec.power_of_two &&
                spec.scale_layout == ScaleLayout::RowMajor,
            "format: expected one beside span, power_of_two or scale_layout, got none");
  }
  return spec;
}

void check_shapes(const RmsNormSpec& spec, Device device, const RmsNormOperands& operands) {
  const TensorView& input = operands.input;
  require(input.dtype == spec.dtype && input.rank() == 2 && input.shape[1] == spec.k,
          "input: expected ", spec.dtype, "[M, ", spec.k, "], got ", input);
  require(input.shape[0] <= spec.max_rows, "input: expected at most ", spec.max_rows, " rows, got ",
          input);
  require_tensor("input", input, spec.dtype, input.shape, device);
  const auto if_set = [&](const char* name, const TensorView& view) {
    if (view.is_set()) require_tensor(name, view, spec.dtype, input.shape, device);
  };
  if_set("residual", operands.residual);
  if_set("sum", operands.sum);
  if (operands.weight.is_set()) {
    require_tensor("weight", operands.weight, spec.weight.value_or(spec.dtype), {spec.k}, device);
  }
  if (spec.format) {
    if_set("output", operands.output);
    require(operands.quantized_output.codes.is_set(), "quantized_output: expected ", *spec.format,
            ", got none");
    check_quantized_output("quantized_output", quantizer_of(spec), input,
                           operands.quantized_output);
  } else {
    require_tensor("output", operands.output, spec.dtype, input.shape, device);
    require(!operands.quantized_output.codes.is_set(),
            "quantized_output: expected none, as the spec has no format, got ",
            operands.quantized_output.format);
  }
}

void check_memory(const RmsNormOperands& operands) {
  const std::pair<const char*, const TensorView&> read[] = {{"input", operands.input},
                                                            {"residual", operands.residual}};
  const std::pair<const char*, const TensorView&> written[] = {{"sum", operands.sum},
                                                               {"output", operands.output}};
  for (const auto& [name, view] : written) {
    require_writable(name, view);
    for (const auto& [source_name, source] : read) {
      if (view.is_set() && source.is_set())
        require_same_or_disjoint(name, view, source_name, source);
    }
    require_disjoint(name, view, "weight", operands.weight);
  }
  require_disjoint("output", operands.output, "sum", operands.sum);
  for_each_part(operands.quantized_output, [&](const char*, const TensorView& part) {
    require_disjoint("quantized_output", part, "residual", operands.residual);
    require_disjoint("quantized_output", part, "weight", operands.weight);
    for (const auto& [name, view] : written) require_disjoint("quantized_output", part, name, view);
  });
}

}  // namespace

RmsNormPlan::RmsNormPlan(const Stream& stream, const RmsNormSpec& spec)
    : Handle(std::make_shared<detail::RmsNormState>(
          detail::RmsNormState{stream, spec, load_builtin(stream, rms_norm_kernel(validated(spec))),
                               Status(stream, "RmsNormPlan", spec.poll_faults)})) {}

void RmsNormPlan::precompile(const RmsNormSpec& spec, const DeviceProperties& device) {
  precompile_builtins({{rms_norm_kernel(validated(spec))}}, device);
}

MatrixView RmsNormPlan::allocate_quantized_output(int64_t rows) const {
  require(spec().format.has_value(), "format: expected one in the spec, got none");
  return allocate_quantized(backend().stream, quantizer_of(spec()), rows);
}

void RmsNormPlan::execute(const Stream& stream, const RmsNormOperands& operands) const {
  const detail::RmsNormState& state = backend();
  require_plan_stream(state.stream, stream);
  check_shapes(state.spec, stream.device(), operands);
  check_memory(operands);
  require(operands.epsilon >= 0 && std::isfinite(operands.epsilon),
          "epsilon: expected a finite number from 0 up, got ", operands.epsilon);
  require(std::isfinite(operands.weight_offset), "weight_offset: expected a finite number, got ",
          operands.weight_offset);
  if (operands.input.shape[0] == 0) return;

  if (state.kernel != nullptr) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    launch_rms_norm(submission, state.kernel, state.spec, operands, state.status);
  } else {
    host::enqueue(stream.backend(), state.status, [spec = state.spec, operands](auto* faults) {
      rms_norm_reference(spec, operands, faults);
    });
  }
}

const RmsNormSpec& RmsNormPlan::spec() const { return backend().spec; }

const Status& RmsNormPlan::status() const { return backend().status; }

}  // namespace sluice
