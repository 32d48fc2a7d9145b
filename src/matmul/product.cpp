#include "matmul/product.hpp"

#include <algorithm>

#include "runtime/cuda/launch.hpp"
#include "runtime/cuda/tensor_map.hpp"

namespace sluice::matmul {
namespace {

using device::divide_up;
using device::kChunk;
using device::Tiling;

void encode_maps(device::ProductArguments& arguments, const Tiling& tiling) {
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const auto side = [](int value) { return static_cast<cuuint32_t>(value); };
  const device::PackedMatrix& weight = arguments.weight;
  const int words = tiling.tile_bytes / 8;  // A side of a box has at most 256 elements.
  cuda::encode(arguments.weight_map,
               {.data = weight.tiles,
                .type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                .shape = {size(words), size(weight.tile_count()), size(weight.chunk_count())},
                .pitches = {size(weight.tile_index(1, 0) * tiling.tile_bytes),
                            size(weight.tile_index(0, 1) * tiling.tile_bytes)},
                .box = {side(words), side(tiling.tiles()), side(tiling.chunks())}});

  // Seen as whole chunks, a row would run on past a K that ends inside one.
  const bool by_stage = weight.k % kChunk == 0 && tiling.pieces == 1;
  arguments.input_by_stage = by_stage;
  cuda::encode(
      arguments.input_map,
      {.data = arguments.input,
       .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
       .shape = {size(by_stage ? kChunk : weight.k), size(arguments.rows),
                 size(by_stage ? weight.chunk_count() : 1)},
       .pitches = {size(arguments.input_stride * 2), Tiling::kRowBytes},
       .box = {kChunk, side(tiling.rows / tiling.pieces), side(by_stage ? tiling.chunks() : 1)},
       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

/// The next kernel's early requests take bandwidth from this one, so it is let in late. A block
/// that has a multiprocessor to itself starts late, and its first inputs should not queue behind
/// weights.
device::Pacing choose_pacing(const Tiling& tiling, int k) {
  const int stages = divide_up(divide_up(k, kChunk), tiling.chunks() * tiling.cluster);
  if (tiling.residents == 1) return {.early = 2, .handover = 2};
  if (stages <= tiling.stages) return {.early = std::max(2, stages - 1), .handover = stages};
  return {.early = tiling.stages, .handover = std::min(tiling.stages - 3, 3)};
}

}  // namespace

device::DenseWork dense_work(const Tiling& tiling, int rows, int n, int blocks) {
  const int left_over = rows % tiling.rows;
  const bool has_narrow = tiling.pieces > 1 && left_over > 0 && left_over <= tiling.rows / 2;
  const int channel_tiles = divide_up(n, tiling.channels());
  const int row_tiles = divide_up(rows, tiling.rows) - (has_narrow ? 1 : 0);
  const int tiles = channel_tiles * row_tiles;
  const int last_round = tiles % blocks;
  const int narrow = has_narrow ? channel_tiles : 0;

  // A piece takes a little more than its share of a tile's time: as long as 28 more rows would.
  const auto time = [&](int pieces) {
    return divide_up(last_round * pieces + narrow, blocks) * (1.0 / pieces + 28.0 / tiling.rows);
  };
  int pieces = 1;
  for (int more = 2; more <= tiling.pieces; more *= 2) {
    if (time(more) < time(pieces)) pieces = more;
  }
  const int whole = tiles - last_round;
  const int first_narrow = whole + last_round * pieces;
  return {channel_tiles, row_tiles, whole, pieces, first_narrow, first_narrow + narrow};
}

Product::Product(cuda::ContextState& context, const Tiling& tiling, CUfunction kernel, int n, int k)
    : tiling(tiling), kernel(kernel), threads(tiling.threads()), pacing(choose_pacing(tiling, k)) {
  // On a kernel of a microsecond or two, starting the ballast costs more than it saves.
  if (tiling.residents == 1 || int64_t{n} * k < 2'000'000) return;
  const cuda::CurrentContext scope(context.raw());
  int registers = 0;
  SLUICE_CU(cuFuncGetAttribute, &registers, CU_FUNC_ATTRIBUTE_NUM_REGS, kernel);
  const int warps_that_fit = 4 * (512 / (divide_up(registers, 8) * 8));
  threads = std::clamp((warps_that_fit / 2 + 1) * device::kWarpSize, threads, 1024);
}

void Product::launch(const cuda::Submission& submission, const TensorView& input,
                     const device::PackedMatrix& weight, const TensorView& bias,
                     const TensorView& output) const {
  const int rows = static_cast<int>(input.shape[0]);
  const int processors = submission.stream().state().properties().multiprocessors;
  const int64_t output_stride = rows > 1 ? output.strides[0] : 0;
  device::ProductArguments arguments{
      .weight = weight,
      .work = dense_work(tiling, rows, weight.n, processors),
      .input = static_cast<const uint16_t*>(input.data),
      .input_stride = rows > 1 ? input.strides[0] : weight.k,
      .output = output.data,
      .output_stride = output_stride,
      .bias = bias.data,
      .rows = rows,
      .bias_is_f32 = bias.dtype == DType::F32,
      .paired_output = output_stride % 2 == 0 &&
                       reinterpret_cast<uintptr_t>(output.data) % byte_size(output.dtype, 2) == 0,
      .pacing = pacing,
  };
  if (tiling.engine != device::Engine::Portable) encode_maps(arguments, tiling);

  const int blocks = tiling.parts() > 1 ? arguments.work.count * tiling.cluster
                                        : std::min(arguments.work.count, processors);
  cuda::launch_with(submission, kernel,
                    {.grid = {static_cast<uint32_t>(blocks)},
                     .block = {static_cast<uint32_t>(threads)},
                     .shared_bytes = static_cast<uint32_t>(tiling.shared_bytes()),
                     .cluster = {static_cast<uint32_t>(tiling.cluster)},
                     .dependent = true},
                    arguments);
}

}  // namespace sluice::matmul
