#include "ops/linear/library_path.hpp"

#include <algorithm>

#include "core/sizes.hpp"
#include "ops/linear/kernels/library_scales.cuh"
#include "ops/linear/spec.hpp"
#include "weights/pack/packed_state.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

using lt::ScaleMode;

void set_scales(lt::Gemm& call, ScaleMode mode, const void* input, const void* weight) {
  call.left.scales = static_cast<const float*>(input);
  call.left.scale_mode = mode;
  call.right.scales = static_cast<const float*>(weight);
  call.right.scale_mode = mode == ScaleMode::Blocks1x128 ? ScaleMode::Blocks128x128 : mode;
}

void arrange_block_scales(Launches& launches, KernelId kernel, const LinearOperands& operands,
                          const LibraryPath::Workspace& workspace) {
  const TensorView& scales = operands.quantized_input.scales;
  device::ArrangeArguments arguments{
      .weight = operands.weight.backend().packed,
      .input = {static_cast<const float*>(scales.data), scales.strides[0], scales.strides[1]},
      .rows = static_cast<int>(scales.shape[0]),
      .by_chunk = workspace.input_scales,
      .by_block = workspace.weight_scales};
  const Grid grid{ceil_div(arguments.rows + arguments.blocks(), device::kArrangeThreads),
                  std::min(arguments.weight.chunks, 256)};
  launches.add(kernel, pdl_launch(grid, device::kArrangeThreads), arguments);
}

}  // namespace

LibraryPath::LibraryPath(const LinearSpec& spec, int64_t above, KernelList& kernels)
    : spec_(spec),
      above_(above),
      leaves_row_scales_(kernels.device.compute_capability == 90 &&
                         spec.weight.format == WeightFormat::FP8 &&
                         takes_quantized_input(spec.weight) && output_type(spec) != DType::F32) {
  if (!dequantizer_of(spec.weight).tile.has_block_scales) return;
  arrange_ = kernels.add(entry_kernel("arrange_scales", "ops/linear/kernels/library_scales.cuh",
                                      "ArrangeArguments", "", "arrange_scales(arguments)"));
}

LibraryPath::Workspace LibraryPath::workspace(Carver& carver, int64_t rows) const {
  if (rows <= above_) return {};
  Workspace workspace{carver.take<std::byte>(Area::Scratch, lt::kWorkspaceBytes)};
  if (!arrange_) return workspace;
  const int64_t chunks = dequantizer_of(spec_.weight).chunks(spec_.weight.k);
  workspace.input_scales = carver.take<float>(Area::Scratch, chunks * rows);
  workspace.weight_scales =
      carver.take<float>(Area::Scratch, ceil_div(spec_.weight.n, 128) * round_up(chunks, 4));
  return workspace;
}

void LibraryPath::prepare(const Stream& stream) {
  const WeightSpec& weight = spec_.weight;
  const WeightDequantizer dequantizer = dequantizer_of(weight);
  const bool is_fp8 = dequantizer.operand == DType::E4M3;
  const float* somewhere = multiplier_.emplace(stream).placeholder();
  const lt::Matrix operand{somewhere, dequantizer.operand,
                           round_up(weight.k, dequantizer.chunk_values())};
  lt::Gemm call{.m = spec_.max_rows,
                .n = weight.n,
                .k = weight.k,
                .left = operand,
                .right = operand,
                .output = {somewhere, output_type(spec_), round_up(weight.n, 8)}};
  call.right.transposed = true;

  std::vector modes{ScaleMode::Scalar};
  if (dequantizer.tile.has_block_scales) {
    modes = {ScaleMode::Blocks1x128};
    call.m = round_up(call.m, 4);
  } else if (is_fp8 && !leaves_row_scales_) {
    modes.push_back(ScaleMode::Vector);
  }
  for (const ScaleMode mode : modes) {
    if (is_fp8) set_scales(call, mode, somewhere, somewhere);
    for (const bool has_bias : {false, true}) {
      call.bias = has_bias ? somewhere : nullptr;
      // cuBLASLt would read that bias as bf16.
      const bool misreads = has_bias && is_fp8 && output_type(spec_) == DType::F32;
      tables_[{mode, has_bias}] =
          misreads ? lt::AlgorithmTable() : lt::AlgorithmTable(*multiplier_, call, above_);
    }
  }
}

bool LibraryPath::serves(int64_t rows) const {
  const auto has_algorithm = [&](const auto& table) { return table.second.find(rows) != nullptr; };
  return rows > above_ && (!arrange_ || rows % 4 == 0) &&
         std::ranges::any_of(tables_, has_algorithm);
}

bool LibraryPath::add_scales(lt::Gemm& call, const LinearOperands& operands,
                             const Workspace& workspace) const {
  const detail::PackedState& weight = operands.weight.backend();
  const TensorView& scales = operands.quantized_input.scales;
  if (arrange_) {
    set_scales(call, ScaleMode::Blocks1x128, workspace.input_scales, workspace.weight_scales);
    return weight.uniformity.has_whole_blocks && call.m % 4 == 0;
  }
  if (!scales.is_set()) return weight.uniformity.has_unit_factor;
  // cuBLASLt takes one scale on each side, or consecutive ones for the rows of both.
  const bool by_row = scales.size() > 1;
  set_scales(call, by_row ? ScaleMode::Vector : ScaleMode::Scalar, scales.data,
             weight.packed.factors);
  return by_row ? !leaves_row_scales_ && scales.strides[0] == 1 : weight.uniformity.has_one_factor;
}

bool LibraryPath::launch(Launches& launches, const TensorView& input,
                         const LinearOperands& operands, const Workspace& workspace) const {
  if (input.shape[0] <= above_) return false;
  const detail::PackedState& weight = operands.weight.backend();
  const DType type = weight.spec.activation;
  const auto matrix = [](const TensorView& view) {
    return lt::Matrix{view.data, view.dtype, view.strides[0]};
  };
  lt::Gemm call{.m = input.shape[0],
                .n = weight.spec.n,
                .k = weight.spec.k,
                .left = {input.data, type, input.strides[0]},
                .right = {.data = weight.packed.data,
                          .dtype = type,
                          .stride = weight.packed.plain_pitch() * 8 / bit_width(type),
                          .transposed = true},
                .residual = adds_residual(operands) ? matrix(operands.residual) : lt::Matrix{},
                .output = matrix(operands.output),
                .bias = operands.bias.data,
                .alpha = operands.alpha,
                .beta = operands.beta};
  const bool has_bias = operands.bias.is_set();
  if (!add_scales(call, operands, workspace) || call.alignment() < 16 ||
      (has_bias && operands.bias.dtype != operands.output.dtype)) {
    return false;
  }
  const lt::Algorithm* algorithm = tables_.at({call.left.scale_mode, has_bias}).find(call.m);
  if (algorithm == nullptr) return false;
  if (arrange_) arrange_block_scales(launches, *arrange_, operands, workspace);
  return multiplier_->launch(launches.raw_stream(), workspace.library, call, lt::Descriptors(call),
                             *algorithm);
}

}  // namespace sluice
