#include <algorithm>
#include <utility>

#include "core/sizes.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/operands.hpp"
#include "runtime/upload.hpp"
#include "weights/pack/joining.hpp"
#include "weights/pack/kernels/arguments.cuh"
#include "weights/pack/packed_state.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

void pack_on_host(const Stream& stream, const std::vector<Joined>& weights,
                  detail::PackedState& state) {
  for (const Joined& weight : weights) {
    std::vector<MatrixView>& copies = state.plain.emplace_back();
    for (const MatrixView& matrix : weight.matrices) {
      for_each_part(
          copies.emplace_back(upload_unchecked(stream, matrix)),
          [&](const char*, const TensorView& part) { state.size_bytes += part.size_bytes(); });
    }
  }
}

/// Takes the memory, and fills in all but what the kernel writes.
void allocate(const Stream& stream, const std::vector<Joined>& weights,
              detail::PackedState& state) {
  const WeightSpec& spec = state.spec;
  const WeightDequantizer dequantizer = dequantizer_of(spec);
  const int64_t count = std::ssize(weights);
  device::PackedMatrix& packed = state.packed;
  packed.n = static_cast<int>(spec.n);
  packed.k = static_cast<int>(spec.k);
  packed.chunks = dequantizer.chunks(spec.k);
  packed.matrices = static_cast<int>(state.matrices);
  const int64_t tiles = packed.tile_index(0, 0, static_cast<int>(count));
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(state.size_bytes, state.size_bytes + round_up(bytes, 16));
  };
  reserve(tiles * dequantizer.tile.bytes);
  const int64_t factors = reserve(4 * count * spec.n);
  const int64_t wide = reserve(4 * (1 + (state.matrices == 0 ? ceil_div(spec.n, 2) : 0)));
  const int64_t block_scales = reserve(dequantizer.tile.has_block_scales ? 8 * tiles : 0);
  int64_t order = reserve(spec.act_order ? 4 * count * spec.k : 0);

  const TensorView memory = stream.allocate(DType::U8, {state.size_bytes});
  state.owner = memory.owner;
  packed.data = static_cast<uint8_t*>(memory.data);
  packed.factors = reinterpret_cast<float*>(packed.data + factors);
  packed.wide = reinterpret_cast<int*>(packed.data + wide);
  stream.fill_bytes(memory.slice(0, wide, wide + 4), 0);
  if (dequantizer.tile.has_block_scales) {
    packed.block_scales = reinterpret_cast<float*>(packed.data + block_scales);
  }
  if (!spec.act_order) return;
  packed.order = reinterpret_cast<int*>(packed.data + order);
  for (const Joined& weight : weights) {
    const TensorView bytes =
        TensorView::contiguous(weight.order.data(), DType::U8, {1, 4 * spec.k});
    stream.copy(memory.slice(0, order, order + bytes.size()).reshape(bytes.shape),
                upload_rows(stream, bytes));
    order += bytes.size();
  }
}

/// Where one matrix of a bank goes.
device::PackedMatrix matrix_of(device::PackedMatrix bank, int index, int tile_bytes) {
  const int64_t tiles = bank.tile_index(0, 0, index);
  bank.data += tiles * tile_bytes;
  bank.factors += int64_t{index} * bank.n;
  if (bank.block_scales != nullptr) bank.block_scales += 2 * tiles;
  if (bank.order != nullptr) bank.order += int64_t{index} * bank.k;
  return bank;
}

void note_what_cublaslt_needs(const std::vector<MatrixView>& matrices, detail::PackedState& state) {
  state.has_one_factor = matrices.size() == 1 && matrices[0].scales.size() == 1;
  state.has_unit_factor =
      std::none_of(matrices.begin(), matrices.end(), [](const MatrixView& matrix) {
        return scaling(matrix.format) == Scaling::Row || matrix.global_scale.is_set();
      });
  state.has_whole_blocks =
      std::all_of(matrices.begin(), matrices.end() - 1,
                  [](const MatrixView& matrix) { return matrix.n() % kFp8Block == 0; });
}

void pack_on_cuda(const Stream& stream, const std::vector<Joined>& weights,
                  detail::PackedState& state) {
  cuda::StreamState& queue = cuda::StreamState::of(stream);
  require_supported(queue.state().properties());
  const KernelSet kernels(queue.state(), pack_kernels(state.spec));
  allocate(stream, weights, state);
  if (state.matrices == 0) note_what_cublaslt_needs(weights[0].matrices, state);

  const int tile_bytes = dequantizer_of(state.spec).tile.bytes;
  for (int index = 0; index < std::ssize(weights); ++index) {
    std::vector<MatrixView> matrices = weights[index].matrices;
    for (MatrixView& matrix : matrices) matrix = upload_unchecked(stream, matrix);
    cuda::Submission submission(queue);
    device::PackArguments arguments{.packed = matrix_of(state.packed, index, tile_bytes),
                                    .in_halves = state.spec.gating == Gating::Halves};
    for (size_t part = 0; part < matrices.size(); ++part) {
      for_each_part(matrices[part], [&](const char*, const TensorView& view) {
        if (!view.device.is_host()) submission.use(view.owner);
      });
      arguments.matrices[part] = stored_matrix(matrices[part]);
    }
    cuda::launch_with(submission, kernels[0].function,
                      {.grid = {static_cast<uint32_t>(state.packed.tile_count())},
                       .block = {device::kPackThreads}},
                      arguments);
  }
  // Under PDL a GEMM reads weights before it waits for the previous kernel, so an empty kernel
  // follows the packer.
  cuda::launch(cuda::Submission(queue), kernels[1].function, {}, nullptr);
  static_cast<cuda::Allocation&>(*state.owner).mark_ready();
}

std::shared_ptr<const detail::PackedState> pack_all(const Stream& stream,
                                                    const std::vector<Joined>& weights,
                                                    int64_t bank_size) {
  auto state = std::make_shared<detail::PackedState>(
      detail::PackedState{weights[0].spec, stream.device(), bank_size});
  (stream.device().is_host() ? pack_on_host : pack_on_cuda)(stream, weights, *state);
  return state;
}

}  // namespace

std::vector<BuiltinKernel> pack_kernels(const WeightSpec& spec) {
  const WeightDequantizer dequantizer = dequantizer_of(spec);
  const char* packer = dequantizer.tile.is_plain() ? "pack_plain" : "pack_quantized";
  std::string text = concat(
      "#include \"weights/formats/", dequantizer.header, "\"\n#include \"weights/pack/kernels/",
      packer, ".cuh\"\nusing namespace sluice::device;\nusing Format = ", dequantizer.type, ";\n");
  // The format's file must agree with its row of the table, by which the memory was sized.
  text += concat("static_assert(Format::Share::kTileBytes == ", dequantizer.tile.bytes, ");\n");
  if (is_microscaled(spec.format)) {
    text += concat("static_assert(Format::kScaleBlock == ", scale_block(spec.format), ");\n");
  }
  text += concat(R"(extern "C" __global__ __launch_bounds__(kPackThreads)
void sluice_pack(const __grid_constant__ PackArguments arguments) { )",
                 packer, "<Format>(arguments); }\n");
  return {{"sluice_pack", text},
          {"sluice_pack_end", R"(extern "C" __global__ void sluice_pack_end() {})"}};
}

const WeightSpec& PackedWeight::spec() const { return backend().spec; }

Device PackedWeight::device() const { return backend().device; }

const std::shared_ptr<Owner>& PackedWeight::owner() const { return backend().owner; }

int64_t PackedWeight::size_bytes() const { return backend().size_bytes; }

PackedWeight pack(const Stream& stream, const MatrixView& matrix, const PackOptions& options) {
  return pack(stream, std::vector{matrix}, options);
}

PackedWeight pack(const Stream& stream, const std::vector<MatrixView>& matrices,
                  const PackOptions& options) {
  require_not_capturing("pack", stream);
  return PackedWeight(pack_all(stream, {join(stream, matrices, options)}, 0));
}

BankSpec PackedBank::spec() const { return {backend().spec, backend().matrices}; }

Device PackedBank::device() const { return backend().device; }

const std::shared_ptr<Owner>& PackedBank::owner() const { return backend().owner; }

int64_t PackedBank::size_bytes() const { return backend().size_bytes; }

PackedBank pack_bank(const Stream& stream, const std::vector<MatrixView>& matrices,
                     const PackOptions& options) {
  return pack_bank(stream, std::vector<std::vector<MatrixView>>{matrices}, options);
}

PackedBank pack_bank(const Stream& stream, const std::vector<std::vector<MatrixView>>& banks,
                     const PackOptions& options) {
  require_not_capturing("pack_bank", stream);
  const std::vector<Joined> weights = join_banks(stream, banks, options);
  return PackedBank(pack_all(stream, weights, std::ssize(weights)));
}

}  // namespace sluice
