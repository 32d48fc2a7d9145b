#include "gemm/gemm.hpp"

#include <algorithm>
#include <bit>

#include "formats/host_matrix.hpp"
#include "runtime/cuda/tensor_map.hpp"
#include "runtime/vectors.hpp"

namespace sluice::gemm {
namespace {

using device::divide_up;
using device::kChunkBytes;
using device::Tiling;

void encode_weight_map(device::GemmArguments& arguments, const Tiling& tiling) {
  const device::PackedMatrix& weight = arguments.weight;
  const int64_t matrices = std::max(weight.matrices, 1);
  if (tiling.tile.is_plain()) {
    // A tile's even channels come first, then its odd ones.
    const int64_t pitch = weight.plain_pitch();
    int tiles = tiling.tiles();
    int chunks = tiling.chunks();
    if (tiling.multicasts) (chunks > 1 ? chunks : tiles) /= 2;
    cuda::encode<5>(arguments.weight_map,
                    {.data = weight.data,
                     .type = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                     .shape = {kChunkBytes, 8, 2, matrices * weight.tile_count(), weight.chunks},
                     .pitches = {2 * pitch, pitch, device::kTileChannels * pitch, kChunkBytes},
                     .box = {kChunkBytes, 8, 2, tiles, chunks},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
    return;
  }
  const int words = tiling.tile.bytes / 8;  // A side of a box has at most 256 elements.
  const int64_t pitch = weight.tile_index(0, 1) * tiling.tile.bytes;
  cuda::encode<4>(arguments.weight_map,
                  {.data = weight.data,
                   .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                   .shape = {words, weight.tile_count(), weight.chunks, matrices},
                   .pitches = {tiling.tile.bytes, pitch, pitch * weight.chunks},
                   .box = {words, tiling.tiles(), tiling.chunks(), 1}});
}

void encode_input_maps(device::GemmArguments& arguments, const Tiling& tiling, int bytes) {
  const device::PackedMatrix& weight = arguments.weight;
  const int chunk = kChunkBytes / bytes;
  const auto encode = [&](device::TensorMap& map, int rows, bool by_stage) {
    cuda::encode(
        map, {.data = arguments.input,
              .type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32,
              .shape = {by_stage ? chunk : weight.k, arguments.rows, by_stage ? weight.chunks : 1},
              .pitches = {arguments.input_pitch, kChunkBytes},
              .box = {chunk, rows, by_stage ? tiling.chunks() : 1},
              .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
  };
  // Seen as whole chunks, a row would run on past a K that ends inside one.
  arguments.input_by_stage = weight.k % chunk == 0 && tiling.slices == 1;
  const int box_rows = tiling.rows / tiling.slices;
  const int last_rows = tiling.is_grouped() ? 0 : arguments.rows % box_rows;
  if (arguments.rows > last_rows) encode(arguments.input_map, box_rows, arguments.input_by_stage);
  if (last_rows > 0) encode(arguments.last_rows_map, last_rows, false);
}

}  // namespace

/// The next kernel's early requests take bandwidth from this one, so it is let in late. A block
/// that has an SM to itself starts late, and its first inputs should not queue behind weights. Nor
/// should a row to be normalised, which all stages wait for.
device::Pacing choose_pacing(const Tiling& tiling, int chunks) {
  const int stages = divide_up(chunks, tiling.chunks() * tiling.cluster);
  if (tiling.residents == 1) return {.early = 2, .handover = 2};
  const int most = tiling.row_bytes > 0
                       ? std::clamp((64 << 10) / tiling.stage_bytes(), 1, tiling.stages)
                       : tiling.stages;
  if (stages <= tiling.stages) {
    return {.early = std::min(std::max(2, stages - 1), most), .handover = stages};
  }
  return {.early = most, .handover = std::clamp(tiling.stages - 3, 1, 3)};
}

device::DenseWork dense_work(const Tiling& tiling, int rows, int n, int blocks) {
  const int left_over = rows % tiling.rows;
  const bool has_narrow = tiling.slices > 1 && left_over > 0 && left_over <= tiling.rows / 2;
  const int channel_tiles = divide_up(n, tiling.channels());
  const int row_tiles = divide_up(rows, tiling.rows) - (has_narrow ? 1 : 0);
  const int tiles = channel_tiles * row_tiles;
  const int last_round = tiles % blocks;
  const int narrow = has_narrow ? channel_tiles : 0;

  // A stream-K slice takes its share of a tile's time, and as long as 28 more rows would.
  const auto time = [&](int slices) {
    return divide_up(last_round * slices + narrow, blocks) * (1.0 / slices + 28.0 / tiling.rows);
  };
  int slices = 1;
  for (int more = 2; more <= tiling.slices; more *= 2) {
    if (time(more) < time(slices)) slices = more;
  }
  const int whole = tiles - last_round;
  const int first_narrow = whole + last_round * slices;
  return {channel_tiles, row_tiles, whole, slices, first_narrow, first_narrow + narrow};
}

void add_input_scales(GemmCall& call, const MatrixView& input) {
  const ScaleGrid grid = scale_grid(input);
  call.input_scales = {input.scales.data, grid.rows > 1 ? grid.row_stride : 0, grid.column_stride,
                       grid.swizzled};
  const TensorView& global = input.global_scale;
  if (!global.is_set()) return;
  call.global_divides = input.global_scale_rule == GlobalScaleRule::Divide;
  if (global.device.is_host()) {
    const float value = read_float(DType::F32, global.data);
    call.alpha = call.global_divides ? call.alpha / value : call.alpha * value;
  } else {
    call.input_global_scale = static_cast<const float*>(global.data);
  }
}

device::GemmArguments gemm_arguments(const Tiling& tiling, const GemmCall& call) {
  const int rows = static_cast<int>(call.input.shape[0]);
  // The stride of a single row may be anything.
  const auto stride = [&](const TensorView& view) {
    return view.shape[0] > 1 ? view.strides[0] : 0;
  };
  const TensorView& output = call.output;
  const uintptr_t first_output =
      reinterpret_cast<uintptr_t>(output.data) * 8 / bit_width(output.dtype);
  device::GemmArguments arguments{
      .weight = call.weight,
      .input = static_cast<const uint8_t*>(call.input.data),
      .input_pitch =
          rows > 1 ? byte_size(call.input.dtype, call.input.strides[0]) : call.weight.plain_pitch(),
      .input_scales = call.input_scales,
      .input_global_scale = call.input_global_scale,
      .norm = call.norm,
      .output = output.data,
      .output_stride = stride(output),
      .residual = call.residual != nullptr ? call.residual->data : nullptr,
      .residual_stride = call.residual != nullptr ? stride(*call.residual) : 0,
      .bias = call.bias != nullptr ? call.bias->data : nullptr,
      .alphas = call.alphas,
      .alpha = call.alpha,
      .beta = call.beta,
      .gate_limit = call.gate_limit,
      .rows = rows,
      .bias_type = float_type(call.bias != nullptr ? call.bias->dtype : DType::F32),
      .bias_in_halves = call.bias_in_halves,
      .global_divides = call.global_divides,
      .output_run = static_cast<uint8_t>(1 << std::countr_zero(8 | first_output | stride(output))),
      .output_factor = 1 / call.output_scale,
  };
  if (tiling.engine == device::Engine::Portable) return arguments;
  encode_weight_map(arguments, tiling);
  if (tiling.copies_input_boxes()) {
    encode_input_maps(arguments, tiling, bit_width(call.input.dtype) / 8);
  }
  return arguments;
}

int threads_with_padding(const Tiling& tiling, int registers) {
  if (tiling.residents == 1) return tiling.threads();
  const int warps_that_fit = 4 * (512 / (divide_up(registers, 8) * 8));
  return std::clamp((warps_that_fit / 2 + 1) * device::kWarpSize, tiling.threads(), 1024);
}

Gemm::Gemm(const Tiling& tiling, const GemmTypes& types, int64_t n, int64_t k, KernelList& kernels)
    : tiling(tiling),
      kernel(kernels.add(gemm_kernel(tiling, types))),
      sms(kernels.device.multiprocessors),
      shared_bytes(tiling.shared_bytes()) {
  const int chunks = types.dequantizer.chunks(k);
  pacing = choose_pacing(tiling, chunks);
  // On a kernel of a microsecond or two, starting the padding warps costs more than it saves.
  is_padded = ceil_div(n, device::kTileChannels) * chunks * tiling.tile.bytes >= 1 << 20;
}

void Gemm::launch(Launches& launches, const GemmCall& call) const {
  require(!tiling.holds_all_rows || call.input.shape[0] <= tiling.rows, "input: expected at most ",
          tiling.rows, " rows for this kernel, got ", call.input);
  device::GemmArguments arguments = gemm_arguments(tiling, call);
  arguments.work = dense_work(tiling, arguments.rows, call.weight.n, sms);
  arguments.pacing = pacing;
  int blocks = tiling.k_splits() > 1 ? arguments.work.count * tiling.cluster
                                     : std::min(arguments.work.count, sms);
  // Pairs are whole, so an odd tile has an idle block beside it.
  if (tiling.multicasts) blocks = std::min(divide_up(blocks, 2), std::max(sms / 2, 1)) * 2;
  const int cluster = tiling.multicasts ? 2 : tiling.cluster;
  const int threads =
      is_padded ? threads_with_padding(tiling, launches.registers(kernel)) : tiling.threads();
  launches.add(kernel, pdl_launch({blocks}, threads, shared_bytes, cluster), arguments);
}

}  // namespace sluice::gemm
