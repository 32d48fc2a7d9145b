#include "ops/linear/staging.hpp"

#include "ops/linear/kernels/place_rows.cuh"
#include "ops/linear/kernels/reorder.cuh"
#include "weights/pack/packed_state.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {

bool Staging::is_needed(const WeightSpec& spec) {
  return takes_microscaled_input(spec) || spec.act_order;
}

Staging::Staging(const WeightSpec& spec, const device::Tiling& tiling, KernelList& kernels)
    : spec_(spec), placed_bytes_(tiling.is_block_scaled() ? tiling.row_chunk_bytes() : 0) {
  if (placed_bytes_ > 0) {
    kernel_ = kernels.add(entry_kernel(
        "place_rows", "ops/linear/kernels/place_rows.cuh", "PlaceArguments", "kPlaceThreads",
        concat("place_rows<", bit_width(spec.activation), ">(arguments)")));
  } else if (spec.act_order) {
    kernel_ = kernels.add(entry_kernel("reorder", "ops/linear/kernels/reorder.cuh",
                                       "ReorderArguments", "", "reorder_columns(arguments)"));
  } else {
    dequantizer_.emplace(spec.format, DType::BF16, kernels);
  }
}

TensorView Staging::workspace(Carver& carver, int64_t rows) const {
  if (placed_bytes_ > 0)
    return carver.aligned_rows(DType::U8, rows,
                               ceil_div(spec_.k, device::kDequantizedChunk) * placed_bytes_);
  return carver.aligned_rows(spec_.act_order ? spec_.activation : DType::BF16, rows, spec_.k);
}

void Staging::launch(Launches& launches, const TensorView& input, const LinearOperands& operands,
                     const TensorView& staged) const {
  if (!spec_.act_order) {
    MatrixView source = operands.quantized_input;
    source.global_scale = {};
    if (dequantizer_) return dequantizer_->launch(launches, source, staged);
    const int chunks = static_cast<int>(staged.shape[1] / placed_bytes_);
    const device::PlaceArguments arguments{stored_matrix(source),
                                           static_cast<uint8_t*>(staged.data), staged.strides[0],
                                           chunks, placed_bytes_};
    const Grid grid{ceil_div(4 * chunks, device::kPlaceThreads),
                    std::min<int64_t>(input.shape[0], 4096)};
    return launches.add(kernel_, pdl_launch(grid, device::kPlaceThreads), arguments);
  }
  device::ReorderArguments arguments{.order = operands.weight.backend().packed.order,
                                     .input = static_cast<const uint16_t*>(input.data),
                                     .input_stride = input.strides[0],
                                     .output = static_cast<uint16_t*>(staged.data),
                                     .output_stride = staged.strides[0],
                                     .rows = static_cast<int>(input.shape[0]),
                                     .k = static_cast<int>(input.shape[1])};
  const Grid grid{ceil_div(arguments.k, device::kReorderThreads), std::min(arguments.rows, 64)};
  launches.add(kernel_, pdl_launch(grid, device::kReorderThreads), arguments);
}

}  // namespace sluice
