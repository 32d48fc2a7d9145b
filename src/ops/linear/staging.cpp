#include "ops/linear/staging.hpp"

#include "ops/linear/checks.hpp"
#include "ops/linear/kernels/reorder.cuh"
#include "runtime/cuda/launch.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

std::vector<BuiltinKernel> Staging::kernels(const WeightSpec& spec) {
  if (takes_microscaled_input(spec)) {
    return dequantize_kernels(spec.format, DType::BF16);
  }
  if (!spec.act_order) return {};
  return {{"sluice_reorder", R"(#include "ops/linear/kernels/reorder.cuh"
extern "C" __global__ void sluice_reorder(const sluice::device::ReorderArguments arguments) {
  reorder_columns(arguments);
})"}};
}

Staging::Staging(const Stream& stream, const LinearSpec& spec) {
  const WeightSpec& weight = spec.weight;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  workspace_ =
      stream.allocate(dequantizer_of(weight).operand, {spec.max_rows, round_up(weight.k, 8)})
          .slice(1, 0, weight.k);
  if (weight.act_order) {
    reorder_ = load_builtins(context, kernels(weight))[0];
  } else {
    dequantizer_.emplace(context, weight.format, DType::BF16);
  }
}

TensorView Staging::launch(cuda::Submission& submission, const LinearOperands& operands) const {
  const TensorView& input = input_rows(operands);
  TensorView staged = workspace_.slice(0, 0, input.shape[0]);
  if (dequantizer_) {
    MatrixView source = operands.quantized_input;
    source.global_scale = {};
    dequantizer_->launch(submission, source, staged);
    return staged;
  }
  submission.use(staged.owner);
  device::ReorderArguments arguments{.order = operands.weight.backend().packed.order,
                                     .input = static_cast<const uint16_t*>(input.data),
                                     .input_stride = input.strides[0],
                                     .output = static_cast<uint16_t*>(staged.data),
                                     .output_stride = staged.strides[0],
                                     .rows = static_cast<int>(input.shape[0]),
                                     .k = static_cast<int>(input.shape[1])};
  const Dim3 grid{static_cast<uint32_t>(device::divide_up(arguments.k, device::kReorderThreads)),
                  static_cast<uint32_t>(std::min(arguments.rows, 64))};
  cuda::launch_with(submission, reorder_,
                    {.grid = grid, .block = {device::kReorderThreads}, .dependent = true},
                    arguments);
  return staged;
}

}  // namespace sluice
