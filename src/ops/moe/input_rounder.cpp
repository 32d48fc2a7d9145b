#include "ops/moe/input_rounder.hpp"

#include "core/sizes.hpp"
#include "runtime/cuda/launch.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/launch_shape.hpp"

namespace sluice {

InputRounder::InputRounder(const Stream& stream, const QuantizeSpec& spec) {
  if (spec.format == WeightFormat::NVFP4) {
    to_fp4_ = load_builtin(stream, kernels(spec).front());
  } else {
    quantizer_.emplace(stream, spec);
  }
}

std::vector<BuiltinKernel> InputRounder::kernels(const QuantizeSpec& spec) {
  if (spec.format != WeightFormat::NVFP4) return quantize_kernels(spec);
  return {{"sluice_moe_round", concat(R"(#include "ops/moe/kernels/rounded_inputs.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kQuantizeThreads)
void sluice_moe_round(const __grid_constant__ QuantizeArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  round_rows_to_fp4<)",
                                      element_type(spec.input), ">(arguments);\n}\n")}};
}

void InputRounder::launch(cuda::Submission& submission, const MatrixView& room, int64_t rows,
                          const Status& status, GroupedOperands& product) const {
  const TensorView input = product.input.slice(0, 0, rows);
  if (quantizer_) {
    quantizer_->launch(submission, input, slice_rows(room, 0, rows), status);
    product.quantized_input = room;
    product.input = {};
    return;
  }
  const TensorView& global = product.quantized_input.global_scale;
  for (const TensorView* view : {&input, &room.codes, &global}) submission.use(view->owner);
  device::QuantizeArguments arguments{
      .input = static_cast<const uint8_t*>(input.data),
      .codes = static_cast<uint8_t*>(room.codes.data),
      .tensor_scale = static_cast<float*>(global.data),
      .input_pitch = byte_size(input.dtype, input.strides[0]),
      .code_pitch = byte_size(room.codes.dtype, room.codes.strides[0]),
      .rows = static_cast<int>(rows),
      .k = static_cast<int>(input.shape[1]),
      .aligned = true};
  cuda::launch_with(submission, to_fp4_,
                    cover_rows(rows, arguments.k / device::kRun, device::kQuantizeThreads),
                    arguments);
  product.input = room.codes;
}

}  // namespace sluice
