#include "ops/linear/staging.hpp"

#include "ops/linear/kernels/reorder.cuh"
#include "weights/pack/packed_state.hpp"

namespace sluice {

bool Staging::is_needed(const WeightSpec& spec) {
  return takes_microscaled_input(spec) || spec.act_order;
}

Staging::Staging(const WeightSpec& spec, KernelList& kernels) {
  if (spec.act_order) {
    reorder_ = kernels.add(entry_kernel("reorder", "ops/linear/kernels/reorder.cuh",
                                        "ReorderArguments", "", "reorder_columns(arguments)"));
  } else {
    dequantizer_.emplace(spec.format, DType::BF16, kernels);
  }
}

void Staging::launch(Launches& launches, const TensorView& input, const LinearOperands& operands,
                     const TensorView& staged) const {
  if (dequantizer_) {
    MatrixView source = operands.quantized_input;
    source.global_scale = {};
    return dequantizer_->launch(launches, source, staged);
  }
  device::ReorderArguments arguments{.order = operands.weight.backend().packed.order,
                                     .input = static_cast<const uint16_t*>(input.data),
                                     .input_stride = input.strides[0],
                                     .output = static_cast<uint16_t*>(staged.data),
                                     .output_stride = staged.strides[0],
                                     .rows = static_cast<int>(input.shape[0]),
                                     .k = static_cast<int>(input.shape[1])};
  const Grid grid{ceil_div(arguments.k, device::kReorderThreads), std::min(arguments.rows, 64)};
  launches.add(reorder_, pdl_launch(grid, device::kReorderThreads), arguments);
}

}  // namespace sluice
