#include "ops/rms_norm/rms_norm.hpp"

#include <bit>
#include <cmath>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/quantize/quantizer.hpp"
#include "ops/rms_norm/kernels/arguments.cuh"
#include "weights/dequantizer.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

int64_t runs_per_thread(int64_t k) {
  return std::bit_ceil<uint32_t>(ceil_div(k, device::kRegionThreads * device::kRun));
}

/// Blocks start too slowly to have one short row each. A block of scales needs up to 8 lanes.
int64_t lanes_per_row(int64_t k) {
  const int64_t lanes = std::bit_ceil<uint32_t>(ceil_div(k, device::kRun));
  return lanes > device::kWarpSize ? 0 : std::max<int64_t>(lanes, 8);
}

device::QuantizeArguments input_only(const TensorView& input) {
  return {.input = static_cast<const uint8_t*>(input.data),
          .input_pitch = byte_size(input.dtype, input.strides[0]),
          .rows = static_cast<int>(input.shape[0]),
          .k = static_cast<int>(input.shape[1]),
          .aligned = has_aligned_rows(input, 16)};
}

void normalize_row(std::vector<double>& row, const TensorView& weight,
                   const RmsNormOperands& operands) {
  std::vector<double> weights(row.size(), 1);
  if (weight.is_set()) decode(weight.dtype, weight.data, weights);
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const double root = std::sqrt(squares / static_cast<double>(row.size()) + operands.epsilon);
  for (size_t k = 0; k < row.size(); ++k) {
    row[k] = row[k] / root * (weights[k] + operands.weight_offset);
  }
}

}  // namespace

BuiltinKernel rms_norm_kernel(const RmsNormSpec& spec) {
  const bool scales_rows = spec.format == WeightFormat::FP8 && spec.span == ScaleSpan::Row;
  return entry_kernel(
      "rms_norm", "ops/rms_norm/kernels/rms_norm.cuh", "RmsNormArguments", "kRegionThreads",
      concat("RmsNorm<", element_type(spec.dtype), ", ",
             element_type(spec.weight.value_or(spec.dtype)), ", ", runs_per_thread(spec.k),
             ", StoredFormat{", static_cast<int>(quantizer_of(spec).format), "}, ", scales_rows,
             ", ", spec.sandwich, ", ", lanes_per_row(spec.k), ">(arguments).run()"));
}

void launch_rms_norm(Launches& launches, KernelId kernel, const RmsNormSpec& spec,
                     const RmsNormOperands& operands) {
  device::RmsNormArguments arguments{
      .common = spec.format ? quantize_arguments(quantizer_of(spec), operands.input,
                                                 operands.quantized_output, launches.faults())
                            : input_only(operands.input),
      .inverse_k = 1 / static_cast<float>(spec.k),
      .epsilon = operands.epsilon,
      .weight_offset = operands.weight_offset,
      .sum_scale = operands.sum_scale};
  const auto take = [&](const TensorView& view) -> device::PlainRows {
    if (!view.is_set()) return {};
    const int64_t pitch = view.rank() == 2 ? byte_size(view.dtype, view.strides[0]) : 0;
    arguments.common.aligned &= (reinterpret_cast<uintptr_t>(view.data) | pitch) % 16 == 0;
    return {static_cast<uint8_t*>(view.data), pitch};
  };
  arguments.residual = take(operands.residual);
  arguments.weight = take(operands.weight);
  arguments.input_weight = take(operands.input_weight);
  arguments.sum = take(operands.sum);
  arguments.output = take(operands.output);

  const int64_t rows = arguments.common.rows;
  if (const int64_t lanes = lanes_per_row(spec.k); lanes > 0) {
    const int64_t threads = std::min<int64_t>(round_up(rows * lanes, device::kWarpSize), 128);
    return launches.add(kernel, pdl_launch({ceil_div(rows * lanes, threads)}, threads), arguments);
  }
  const int64_t threads =
      round_up(ceil_div(spec.k, device::kRun * runs_per_thread(spec.k)), device::kWarpSize);
  launches.add(kernel, pdl_launch({rows}, threads), arguments);
}

void rms_norm_reference(const RmsNormSpec& spec, const RmsNormOperands& operands,
                        device::FaultRecord* status) {
  const auto or_scratch = [&](const TensorView& view) {
    return view.is_set() ? view : allocate_host_tensor(spec.dtype, operands.input.shape);
  };
  const TensorView sum = or_scratch(operands.sum);
  const TensorView output = or_scratch(operands.output);
  std::vector<double> values(spec.k);
  std::vector<double> residuals(spec.k);
  for (int64_t row = 0; row < operands.input.shape[0]; ++row) {
    decode(spec.dtype, row_start(operands.input, row), values);
    if (spec.sandwich) normalize_row(values, operands.input_weight, operands);
    if (operands.residual.is_set()) {
      decode(spec.dtype, row_start(operands.residual, row), residuals);
      for (int64_t k = 0; k < spec.k; ++k) values[k] += residuals[k];
    }
    for (double& value : values) value *= operands.sum_scale;
    encode(spec.dtype, values, row_start(sum, row));
    decode(spec.dtype, row_start(sum, row), values);
    normalize_row(values, operands.weight, operands);
    encode(spec.dtype, values, row_start(output, row));
  }
  if (spec.format) quantize_on_host(quantizer_of(spec), output, operands.quantized_output, status);
}

}  // namespace sluice
