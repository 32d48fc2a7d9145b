#include "ops/moe/input_rounder.hpp"

#include "weights/dequantizer.hpp"

namespace sluice {

InputRounder::InputRounder(const QuantizeSpec& spec, KernelList& kernels) {
  if (spec.format == WeightFormat::NVFP4) {
    to_fp4_ = kernels.add(
        quantize_kernel("moe_round", "ops/moe/kernels/rounded_inputs.cuh", "kQuantizeThreads",
                        concat("round_rows_to_fp4<", element_type(spec.input), ">")));
  } else {
    quantizer_.emplace(spec, kernels);
  }
}

void InputRounder::launch(Launches& launches, const MatrixView& room, int64_t rows,
                          GroupedOperands& operands) const {
  const TensorView input = operands.input.slice(0, 0, rows);
  if (quantizer_) {
    quantizer_->launch(launches, input, slice_rows(room, 0, rows));
    operands.quantized_input = room;
    operands.input = {};
    return;
  }
  const TensorView& global = operands.quantized_input.global_scale;
  device::QuantizeArguments arguments{
      .input = static_cast<const uint8_t*>(input.data),
      .codes = static_cast<uint8_t*>(room.codes.data),
      .tensor_scale = static_cast<float*>(global.data),
      .input_pitch = byte_size(input.dtype, input.strides[0]),
      .code_pitch = byte_size(room.codes.dtype, room.codes.strides[0]),
      .rows = static_cast<int>(rows),
      .k = static_cast<int>(input.shape[1]),
      .aligned = true};
  launches.add(to_fp4_, cover_rows(rows, arguments.k / device::kRun, device::kQuantizeThreads),
               arguments);
  operands.input = room.codes;
}

}  // namespace sluice
